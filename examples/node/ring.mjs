// Puts a wrapped ring, or reads one back, with nothing but the .proto. See docs/protocol.md.
//
//   node ring.mjs unix:/path/to/kvstored.sock put '[5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]'
//   node ring.mjs unix:/path/to/kvstored.sock get '[5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]'
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import loader from "@grpc/proto-loader";

const [address, verb, tokensJson] = process.argv.slice(2);
const proto = fileURLToPath(new URL("../../proto/kvstore/v1/kvstore.proto", import.meta.url));
const definition = loader.loadSync(proto, { keepCase: true, longs: Number, enums: String, defaults: true, oneofs: true });
const client = new (grpc.loadPackageDefinition(definition).kvstore.v1.KVStore)(address, grpc.credentials.createInsecure());

const [HEADS, WIDTH, SIZE, KEEP] = [2, 4, 8, 2];
const NAMES = ["keys", "values"];
const ids = JSON.parse(tokensJson);
const tokens = Buffer.from(BigInt64Array.from(ids, BigInt).buffer);
const model = { id: "node-example" };
const layout = {
  windows: [{ size: SIZE, keep: KEEP }],
  layers: [{
    kind: "RotatingKVCache",
    params: { max_size: SIZE, keep: KEEP },
    track: 1,
    rows: NAMES.map((name) => ({ name, dtype: "FLOAT32", outer: [1, HEADS], inner: [WIDTH] })),
  }],
};

// A ring has `rows` rows in each buffer, has seen `offset` tokens, and writes next at `idx`.
function emptyRing(rows, offset, idx) {
  const [keys, values] = NAMES.map(() => new Float32Array(HEADS * rows * WIDTH));
  return { rows, offset, idx, keys, values };
}

function row(ring, name, head, position) {
  let index = position;
  if (position >= KEEP) {
    index = ring.idx - (ring.offset - position);
    if (index < KEEP) index += ring.rows - KEEP;
  }
  const start = (head * ring.rows + index) * WIDTH;
  return ring[name].subarray(start, start + WIDTH);
}

// A part holds each tensor in turn, as (heads, positions, width).
function* rowsOnTheWire(ring, part) {
  for (const name of NAMES)
    for (let head = 0; head < HEADS; head++)
      for (let position = part.start; position < part.end; position++)
        yield position >= part.use_start && position < part.use_end ? row(ring, name, head, position) : null;
}

// Stands in for an engine that decodes one token at a time.
function decode() {
  const ring = emptyRing(Math.min(ids.length, SIZE), 0, 0);
  for (const id of ids) {
    ring.idx = (ring.idx === SIZE ? KEEP : ring.idx) + 1;
    ring.offset += 1;
    for (let head = 0; head < HEADS; head++) {
      const keys = Array.from({ length: WIDTH }, (_, column) => 100 * id + 10 * head + column);
      row(ring, "keys", head, ring.offset - 1).set(keys);
      row(ring, "values", head, ring.offset - 1).set(keys.map((value) => -value));
    }
  }
  return ring;
}

async function put() {
  const ring = decode();
  const firstRow = ring.offset > ring.rows ? ring.offset - (ring.rows - KEEP) : 0;
  const checkpoint = { layers: [{ scalars: { _idx: ring.idx } }], first_rows: [firstRow] };
  const call = client.Put();
  call.write({ start: { model, tokens, layout, checkpoint } });
  for await (const response of call) {
    if (response.step === "result") return response.result;
    if (response.step !== "wanted") continue;
    response.wanted.parts.forEach((part, index) => {
      const floats = Float32Array.from([...rowsOnTheWire(ring, part)].flatMap((values) => [...values]));
      call.write({ piece: { part: index, offset: 0, data: Buffer.from(floats.buffer) } }); // Cut larger ones at 4 MiB.
    });
    call.end();
  }
  throw new Error("the call ended early");
}

function assemble(plan, payloads) {
  if (!plan.length) return { miss: plan.reason.text };
  const firstRow = plan.checkpoint?.first_rows[0] ?? plan.length - (SIZE - KEEP);
  const rows = plan.length - Math.max(firstRow - KEEP, 0);
  const ring = emptyRing(rows, plan.length, plan.checkpoint?.layers[0].scalars._idx ?? rows);
  plan.parts.forEach((part, index) => {
    const floats = new Float32Array(payloads[index].buffer);
    [...rowsOnTheWire(ring, part)].forEach((target, n) => target?.set(floats.subarray(n * WIDTH, (n + 1) * WIDTH)));
  });
  return { offset: ring.offset, idx: ring.idx, keys: [...ring.keys], values: [...ring.values] };
}

async function get() {
  const call = client.Get();
  call.end({ start: { query: { model, tokens, layout } } });
  let plan, payloads;
  for await (const response of call) {
    if (response.step === "plan") {
      plan = response.plan;
      payloads = plan.parts.map((part) => new Uint8Array(part.size));
    }
    if (response.step === "piece") payloads[response.piece.part].set(response.piece.data, response.piece.offset);
    if (response.step === "done") return assemble(plan, payloads);
  }
  throw new Error("the call ended early");
}

console.log(JSON.stringify(await { put, get }[verb]()));
client.close();

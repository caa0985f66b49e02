// Calls to the dashboard's server, which api.py answers.

export class Refusal extends Error {}
export class DaemonAway extends Error {}
export class DashboardEnded extends Error {}

export async function call(name, request = {}) {
  let response, reply;
  try {
    response = await fetch(name, { method: "POST", body: JSON.stringify(request) });
    reply = await response.json();
  } catch {
    throw new DashboardEnded("this dashboard has ended");
  }
  if (!response.ok) throw new (response.status === 503 ? DaemonAway : Refusal)(reply.error);
  return reply;
}

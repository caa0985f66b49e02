"""Requests on a scheduler in the test's own process, with no server."""

from concurrent.futures import ThreadPoolExecutor

import mlx_lm

import tiny
from harness import until
from kvstore_client.caching.live import LiveCaches
from kvstore_client.caching.planning import Prompt
from kvstore_client.models.mlx_lm import MlxLmModel
from kvstore_client.ranks import Ranks
from kvstore_client.runtime import progress
from kvstore_client.runtime.sampling import Sampler
from kvstore_client.runtime.scheduler import Limits, Scheduler
from kvstore_client.runtime.sequence import DecodeOptions, Sequence, Stage
from kvstore_client.tokens import as_tokens


def cold(model, tokens, count, **options):
    return [each.token for each in mlx_lm.stream_generate(model, tiny.tokenizer(), tokens, count, **options)]


class Job:
    """Records what the scheduler says of one request."""

    def __init__(self, count):
        self.count, self.reply, self.progress, self.reused, self.error = count, [], [], None, None

    def on_progress(self, done):
        self.progress.append(done)

    def on_start(self, reuse):
        self.reused = reuse.length

    def on_token(self, token):
        self.reply.append(token.id)
        return len(self.reply) == self.count

    def on_end(self, error):
        self.error = error

    @property
    def has_ended(self):
        return self.seq.stage == Stage.ENDED

    @property
    def shown(self):
        """The state and the tokens done, as `status` has them."""
        row = progress.describe(self.seq)
        return row.State.Name(row.state).lower(), row.done_tokens

    @property
    def waiting_for(self):
        return self.seq.task and self.seq.task.waiting_for


class Runtime:
    def __init__(self, client, model, step_size=2048, prefills=8, model_id=None):
        self.model, self.live = model, LiveCaches()
        self.store = client.for_id(model_id) if model_id else client.for_model(model)
        self.scheduler = Scheduler(self.live, Limits(step_size, prefills), Ranks(), ThreadPoolExecutor(8))

    def add(self, tokens, count=6, sampler=None, **prompt):
        """A `count` of -1 never ends."""
        job, ids = Job(count), as_tokens(tokens)
        options = DecodeOptions(sampler or Sampler(), count)
        spec = self.store.cache_spec(self.model)
        job.seq = Sequence(MlxLmModel(self.model), spec, Prompt(ids, ids, len(ids) - 4, **prompt), options, job)
        self.scheduler.add(job.seq)
        return job

    def step_until(self, condition):
        def is_met():
            for _ in range(200):
                if condition():
                    return True
                self.scheduler.step()
            return False

        until(is_met, 60)

    def finish(self, *jobs):
        self.step_until(lambda: all(job.has_ended for job in jobs))
        self.store.scope.link.saver.drain()
        return jobs[0]

    def cancel(self, *jobs):
        self.scheduler.cancel([job.seq for job in jobs])
        self.store.scope.link.saver.drain()

"""A tiny llama that a test can hold while it loads, or in the step that has a given character."""

import tiny
from harness import until

_CODE = """
import os, time
from mlx_lm.models.llama import Model as Llama, ModelArgs

def pass_gate(name):
    gate = os.path.join(GATES, name)
    if os.path.exists(gate):
        open(gate + " reached", "w").close()
    while os.path.exists(gate):
        time.sleep(0.02)

class Model(Llama):
    def __init__(self, args):
        pass_gate("load")
        super().__init__(args)

    def __call__(self, inputs, cache=None):
        for mark in "!#~":
            if (inputs == ord(mark)).any().item():
                pass_gate(mark)
        return super().__call__(inputs, cache)
"""


class Model:
    """Its template puts "~" before each earlier reply, so that there is work ahead after a chat's turn."""

    def __init__(self, folder, *closed_gates):
        self.folder, self._gates = tiny.save("llama", folder, model_file="gated.py"), folder.with_name("gates")
        (folder / "gated.py").write_text(f"GATES = {str(self._gates)!r}{_CODE}")
        marked = "{{ '~' if m.role == 'assistant' }}{{ m.content }}"
        (folder / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("{{ m.content }}", marked))
        self._gates.mkdir()
        for gate in closed_gates:
            (self._gates / gate).touch()

    def open(self, gate):
        (self._gates / gate).unlink()

    def await_arrival(self, gate):
        until((self._gates / f"{gate} reached").exists, 120)

"""Scenarios that need a JAX of their own: `python -m tests.scale.worker SCENARIO FILE [PROCESS PORT]`."""

import os
import pickle
import signal
import sys
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np
from jaxlib import _jax
from pytest import MonkeyPatch

import glmm_jax as gj
from glmm_jax.engine import tiling
from glmm_jax.engine.binding import bind
from glmm_jax.fitting import batches, objective, runner
from glmm_jax.fitting.parameters import Parameters
from glmm_jax.fitting.progress import Progress
from tests.scale import cases
from tests.scale.cases import MODEL, PARAMS, SAMPLING, SERIAL


def everything(arguments, **options):
    """What the tests compare with one device's results."""
    data = gj.group(**arguments, **options)
    fit = gj.fit(MODEL, PARAMS, data)
    found = {"fit": cases.facts(fit), "sandwich": fit.sandwich_errors, "summary": str(fit.summary())}
    found["streamed"] = cases.facts(gj.fit(MODEL, PARAMS, gj.group(**arguments, **options, stream=True)))
    found["gradient"] = cases.value_and_gradient(data)
    found["integral"] = gj.integrate(SERIAL, PARAMS, data, SAMPLING, start=fit.modes)
    return data, fit, found


def devices():
    data, fit, found = everything(cases.ragged(), devices=jax.devices())
    found["blocks"] = [shard.data.shape for shard in data.store.columns["y"].addressable_shards]
    found["bootstrap"] = bootstrap(devices=jax.devices())
    return found | whole_data(data, fit) | few_subjects(devices=jax.devices())


def whole_data(data, fit):
    given = gj.posterior(MODEL, PARAMS, data)
    mean = fit.predict(mean=lambda params, b, row, subject: row["x"] @ params["beta"] + b)
    drawn = given.expect(jax.numpy.exp), given.sample(jax.random.key(0), 2)
    return {"rows": data.rows, "posterior": (given.mean, given.covariance, drawn), "prediction": np.asarray(mean)}


def bootstrap(**options):
    data = gj.group(**cases.ragged() | {"weights": None}, **options)
    return gj.fit(MODEL, PARAMS, data, sampler=cases.SAMPLER).bootstrap(2, seed=0).confint().to_numpy()


def few_subjects(**options):
    data = gj.group(**cases.ragged(2, longest=5), **options)
    return {"few": cases.value_and_gradient(data, SERIAL, gj.Laplace())}


def accelerator():
    """The branches for a GPU, on the CPU. Tiles are then made small, so that there are several batches."""
    jax.default_backend = lambda: "gpu"
    data, _, found = everything(cases.ragged())
    (piece,) = bind(MODEL, PARAMS, data).pieces
    found["tile"] = piece.block.shape
    tiling.rows_per_tile = lambda: 128
    events, evaluate, add_up = [], runner.evaluate_batch, batches.totals

    class Watched:
        def __init__(self, *arguments):
            self.totals = add_up(*arguments)

        def __array__(self, dtype=None, copy=None):
            events.append("read")
            return np.asarray(self.totals)

    def launch(*arguments):
        events.append("launch")
        return evaluate(*arguments)

    parameters = Parameters(PARAMS, None, None, data.dtype)
    with objective.Objective(MODEL, parameters, data, None) as likelihood:
        (point,) = likelihood.from_modes(parameters.start, SAMPLING, [None])
        runner.evaluate_batch, batches.totals, sent, put = launch, Watched, [], jax.device_put
        jax.device_put = lambda tree, device: put(sent.append(tree) or tree, device)
        jax.config.update("jax_transfer_guard", "disallow")  # for the workers too
        with jax.transfer_guard_device_to_host("allow"):
            again = likelihood(parameters.start, point)
    jax.config.update("jax_transfer_guard", "allow")
    sent = [leaf.size for leaf in jax.tree.leaves(sent) if not isinstance(leaf, jax.Array)]
    return found | {"events": events, "sent": sent, "value": again.value}


def refusal(function):
    try:
        function()
    except (Exception, KeyboardInterrupt) as error:
        return f"{type(error).__name__}: {error}"


def processes():
    me, devices = jax.process_index(), jax.devices()
    own = cases.ragged(keep=lambda number: (number % 3 == 0) == me)

    def grouping(rows, by):
        return refusal(lambda: gj.group(rows, by, devices=devices))

    time.sleep(35 * me)  # loading its data, for longer than Gloo waits to connect
    refusals = {
        "label": grouping(np.zeros(2), [7, 8 + me]),
        "types": grouping(np.zeros(1), np.array([["1"], [2]][me])),
        "columns": grouping({"xy"[me]: np.zeros(1)}, [me]),
        "input": grouping(np.zeros(1 + me), [me]),
    }
    data, fit, found = everything(own, devices=devices)
    refusals["start"] = refusal(lambda: gj.fit(MODEL, PARAMS | {"age": float(me)}, data))
    refusals["rule"] = refusal(lambda: gj.fit(MODEL, PARAMS, data, gj.Quadrature(3 + me)))
    refusals["constraint"] = refusal(
        lambda: gj.fit(MODEL, PARAMS, data, constraints={"log_sd": gj.positive} if me else None)
    )
    refusals["method"] = refusal(lambda: gj.fit(MODEL, PARAMS, data, "laplace" if me else gj.Auto()))
    with MonkeyPatch.context() as patch:
        patch.setattr(Progress, "__call__", lambda *_: me and signal.default_int_handler(signal.SIGINT, None))
        refusals["ctrl-c"] = refusal(lambda: gj.fit(MODEL, PARAMS, data))
    refusals["save"] = refusal(lambda: fit.save(sys.argv[2] + ".fit"))
    refusals["predict"] = refusal(lambda: fit.predict(mean=lambda params, b, row, subject: b))
    if me:
        own["rows"]["x"][0, 1] = np.nan
        found["holder"] = own["by"][0]
    refusals["missing"] = refusal(lambda: gj.fit(MODEL, PARAMS, gj.group(**own, devices=devices)))
    return found | {"refusals": refusals}


def death():
    """Process 1 is killed during its fifth evaluation."""
    count = iter(range(5 if jax.process_index() else 10**6))
    Progress.__call__ = lambda *_: next(count, None) is None and os.kill(os.getpid(), signal.SIGKILL)
    own = cases.ragged(keep=lambda number: number % 2 == jax.process_index())
    gj.fit(MODEL, PARAMS, gj.group(**own, devices=jax.devices()), gj.Laplace())


if __name__ == "__main__":
    scenario, path, *place = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 3 if scenario == "devices" else 1)
    if place:
        # Otherwise Gloo listens at whatever address the machine's name has, if it has any.
        _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
        address = f"127.0.0.1:{place[1]}"
        jax.distributed.initialize(
            address,
            2,
            int(place[0]),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
            heartbeat_timeout_seconds=10 if scenario == "death" else 100,
        )
    result = globals()[scenario]()
    Path(path).write_bytes(
        pickle.dumps(jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, result))
    )

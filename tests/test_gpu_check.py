"""The self-check: which kernels it turns away, what it keeps, and when it is skipped."""

import copy
import json
import signal
from unittest import mock

import pytest
import torch
from gpu_helpers import CARD, DEVICE, is_fused, on_the_card, randomized
from helpers import assert_near, blobs, cli
from torch import nn
from torch.utils.checkpoint import checkpoint
from triton.runtime.errors import OutOfResources, PTXASError

import nin
from nin import kernels
from nin.kernels.gpu import card as cards
from nin.kernels.gpu import check, choose, launch, verdicts
from nin.kernels.gpu.launch import Launcher
from nin.kernels.gpu.trial import Trial
from nin.layers import MLPConv2d
from nin.models.spec import Architecture, Block
from nin.training.recipes import RECIPES
from nin.training.step import Step

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TINY = Architecture(name="tiny", blocks=(Block(window=3, widths=(8, "classes"), linear_output=True),))


class Clock:
    """Stands in for the card's timer, so that no test depends on speed."""

    def __init__(self):
        self.fused, self.launching, self.plain, self.readings = 1.0, 0.5, 2.0, 0

    def __call__(self, work, graphed):
        self.readings += 1
        if getattr(work, "__func__", None) is Trial.plain:
            return self.plain
        choice = work.args[-1]
        if not isinstance(choice, Launcher):
            return 1 / choice.programs
        return self.fused if graphed else self.fused + self.launching


@pytest.fixture(autouse=True)
def clock(tmp_path, monkeypatch):
    monkeypatch.setenv("NIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cards, "seconds", clock := Clock())
    monkeypatch.setattr(check, "_IMAGES", 4)
    with on_the_card():
        yield clock
        monkeypatch.undo()  # a test's own patches lie over those of `on_the_card`, so they must come off first


@pytest.fixture
def block():
    return randomized(MLPConv2d(3, (8, 8), 3))


@pytest.fixture
def x():
    return torch.randn(2, 3, 5, 4, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def as_a_new_process():
    choose._outcomes.clear()


def spoil(monkeypatch, name, action):
    """After each launch of the kernel of that name, `action` gets its arguments."""
    real = Launcher.launch

    def spoilt(self, kernel, grid, /, **arguments):
        real(self, kernel, grid, **arguments)
        if kernel.fn.__name__ == name:
            action(arguments)

    monkeypatch.setattr(Launcher, "launch", spoilt)


def assert_turned_away(network, x, capsys, reason):
    """With the plain modules' result and one line, now and in the next process."""
    with kernels.plain_modules():
        torch.manual_seed(0)
        expected = copy.deepcopy(network)(x)
    for _ in range(2):
        for _ in range(2):
            torch.manual_seed(0)
            y = network(x)
            assert not is_fused(y) and torch.equal(y, expected)
        (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]
        assert reason in line and "Plain modules run instead" in line
        as_a_new_process()


def test_sound_kernels_pass_once_and_keep_their_settings(block, x, clock, capsys, tmp_path):
    assert is_fused(block(x)) and "Checking the fused kernels" in capsys.readouterr().err
    (path,) = (tmp_path / "cache" / "kernels").iterdir()
    kept = json.loads(path.read_text())
    assert kept["objection"] is None and kept["eager_objection"] is None
    assert kept["settings"]["stage 1: product, backward"]["programs"] == 3  # the fastest by this clock
    readings = clock.readings
    as_a_new_process()
    assert is_fused(block(x)) and clock.readings == readings and not capsys.readouterr().err
    (outcome,) = choose._outcomes.values()
    assert outcome.launcher.settings["stage 1: product, backward"].programs == 3


@pytest.mark.parametrize("change", ["card", "software", "network", "batch", "damaged file"])
def test_a_verdict_holds_only_for_what_was_checked(block, x, change, clock, monkeypatch, tmp_path):
    with torch.no_grad():
        block(x)
        readings = clock.readings
        as_a_new_process()
        if change == "card":
            monkeypatch.setattr(cards, "find_card", lambda _: CARD._replace(name="another"))
        elif change == "software":
            monkeypatch.setattr(verdicts, "_software", lambda: ("newer",))
        elif change == "network":
            block = MLPConv2d(3, (8, 16), 3).to(DEVICE)
        elif change == "batch":
            x = x.repeat(4, 1, 1, 1)
        else:
            next((tmp_path / "cache" / "kernels").iterdir()).write_text('{"objection')
        block(x)
    assert clock.readings > readings


@pytest.mark.parametrize(
    ("kernel", "fault", "what"),
    [
        ("product_forward", lambda given: given["RESULTS"][-1].mul_(1.01), "output"),
        ("product_forward", lambda given: given["RESULTS"][-1][-1, -1, -1].fill_(torch.nan), "output"),
        ("product_backward", lambda given: given["BY_MATRIX"][:, 0].zero_(), "gradient for the filters of stage 0"),
        ("pool_backward", lambda given: given["SUMS"].mul_(1.05), "gradient for the bias of stage 1"),
    ],
    ids=["scaled", "not finite", "a lost row", "a bias"],
)
def test_a_wrong_kernel_is_turned_away(block, x, kernel, fault, what, monkeypatch, capsys):
    spoil(monkeypatch, kernel, fault)
    nn.init.zeros_(block.conv1.weight)  # dead weights of the user's hide nothing
    assert_turned_away(block, x, capsys, f"disagree with the plain modules on the {what}")


@pytest.mark.parametrize("factor", [1, 1.04])
def test_under_autocast_rounding_passes_and_a_small_fault_does_not(x, factor, monkeypatch):
    spoil(monkeypatch, "norm_backward", lambda given: given["BY_GAMMA"].mul_(factor))
    network = randomized(MLPConv2d(3, (8, 8), 3, norm=nn.BatchNorm2d, pool=nn.MaxPool2d(2)))
    with torch.autocast(DEVICE.type, torch.float16):
        assert is_fused(network(x)) == (factor == 1)


def test_wrong_running_statistics_are_turned_away(x, monkeypatch, capsys):
    spoil(monkeypatch, "norm_forward", lambda given: given["VARIANCE"].mul_(1.01))
    assert_turned_away(randomized(MLPConv2d(3, (8,), 1, norm=nn.BatchNorm2d)), x, capsys, "running variance")


def test_unfair_dropout_is_turned_away(block, x, monkeypatch, capsys):
    monkeypatch.setattr("nin.kernels.gpu.pooling._DROP_BITS", 25)
    block.add_module("dropout", nn.Dropout())
    assert_turned_away(block, x, capsys, "wrong share")


def test_a_slow_kernel_is_turned_away(block, x, clock, capsys):
    clock.fused = 2.5
    assert_turned_away(block, x, capsys, "slower here (2500 ms against 2000)")


def test_kernels_that_are_slow_only_to_launch_run_only_in_a_graph(block, x, clock, capsys, monkeypatch):
    clock.launching = 1.5
    assert_turned_away(block, x, capsys, "slower outside a CUDA graph")
    with kernels.working_on(kernels.Job(graphed=True)):
        assert is_fused(block(x)) and not capsys.readouterr().err
    monkeypatch.setattr(cards, "is_capturing", lambda: True)
    assert is_fused(block(x))


@pytest.mark.parametrize("error", [PTXASError("out of\nregisters"), OutOfResources(2, 1, "shared memory")])
def test_a_kernel_that_fails_to_compile_is_turned_away(block, x, error, monkeypatch, capsys):
    def fail(_):
        raise error

    spoil(monkeypatch, "product_backward", fail)
    assert_turned_away(block, x, capsys, f"failed to compile or to run ({type(error).__name__}")


def test_kernels_that_passed_once_and_compile_no_longer_are_turned_away(block, x, monkeypatch, capsys):
    assert is_fused(block(x))
    as_a_new_process()
    with monkeypatch.context() as patch:
        spoil(patch, "product_backward", lambda _: 1 / 0)
        assert_turned_away(block, x, capsys, "ZeroDivisionError")
    assert is_fused(block(x))


def test_a_choice_that_does_not_fit_the_card_is_passed_over(monkeypatch):
    def work(choice):
        if choice.rows > 32:
            raise OutOfResources(2, 1, "shared memory")
        return choice.rows

    monkeypatch.setattr(cards, "seconds", lambda timed, graphed: 1 / timed())
    choices = [verdicts.Settings(rows=rows, columns=16) for rows in (64, 16, 32)]
    assert launch.Tuner(CARD).run("task", choices, work) == 32 and Launcher(CARD).run("task", choices, work) == 16


def test_kernels_are_compiled_once_each_and_a_failure_there_is_left_to_the_launch():
    kernel, compiler = mock.Mock(__name__="kernel"), launch.Compiler(CARD)
    kernel.warmup.side_effect = SystemError("AST constructor recursion depth mismatch")
    for count, rows in [(5, 16), (9, 16), (9, 32)]:
        compiler.launch(kernel, (count,), VALUES=torch.empty(count), count=count, ROWS=rows)
    compiler.compile()
    assert sorted(call.kwargs["ROWS"] for call in kernel.warmup.call_args_list) == [16, 32]


def test_a_want_of_memory_is_not_held_against_them(block, x, monkeypatch, capsys):
    def exhaust(_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        spoil(patch, "product_forward", exhaust)
        assert_turned_away(block, x, capsys, "too little free memory")
    assert is_fused(block(x))


def test_they_need_no_cache(block, x, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NIN_CACHE", str(tmp_path / "file"))
    assert is_fused(block(x))


def test_the_check_changes_no_weight_statistic_or_random_state(x):
    def first_call():
        network = randomized(MLPConv2d(3, (8,), 3, norm=nn.BatchNorm2d))
        network.add_module("dropout", nn.Dropout())
        y = network(x)
        assert is_fused(y) and all(p.grad is None for p in network.parameters())
        return [y, *network.state_dict().values(), torch.rand(4), torch.rand(4, device=DEVICE)]

    assert_near(first_call(), first_call(), 0)  # with the check, and then without


def test_the_check_can_run_inside_any_mode_of_the_callers(block, x):
    checkpoint(block, x, use_reentrant=False).sum().backward()
    block.add_module("dropout", nn.Dropout())
    with torch.inference_mode():
        block(x)
    assert [outcome.launcher is not None for outcome in choose._outcomes.values()] == [True, True]


def test_nothing_is_checked_while_a_graph_is_captured(block, x, clock, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cards, "is_capturing", lambda: True)
        assert not is_fused(block(x)) and clock.readings == 0
    assert is_fused(block(x))
    monkeypatch.setattr(cards, "is_capturing", lambda: True)
    assert is_fused(block(x))


def test_a_short_job_skips_the_check_and_the_kernels(block, x, clock, monkeypatch):
    def fused_if_it_saves(seconds):
        as_a_new_process()
        seconds_an_image = 3 * 5 * 4 * (27 * 8 + 8 * 8) / (choose._MULTIPLY_ADDS_A_SECOND * CARD.processors)
        with kernels.working_on(kernels.Job(images=seconds / (choose._PART_SAVED * seconds_an_image))):
            return is_fused(block(x))

    assert not fused_if_it_saves(10) and clock.readings == 0
    assert fused_if_it_saves(100)
    assert fused_if_it_saves(10) and not fused_if_it_saves(1)  # they now need only loading
    monkeypatch.setenv("NIN_KERNELS", "on")
    assert fused_if_it_saves(0)
    monkeypatch.setenv("NIN_KERNELS", "off")
    assert not fused_if_it_saves(100)


def test_a_slip_in_the_switch_is_refused(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("NIN_KERNELS", "of")
    outcome = cli("train", photos, "--out", tmp_path / "run")
    assert outcome.code == 2 and "NIN_KERNELS must be auto, on or off" in outcome.err


def train(out=None, **options):
    recipe = RECIPES["fast"].replace(precision="float32", epochs=2, batch_size=4, val=0.0)
    return nin.train(*blobs(8, size=(6, 6))[:2], out=out, recipe=recipe, arch=TINY, device=str(DEVICE), **options)


def test_short_commands_never_wait_for_the_check_and_long_ones_get_the_kernels(clock, capsys, monkeypatch):
    model, (images, labels, _) = train(), blobs(8, size=(6, 6), seed=1)
    model.predict(images[0]), model.evaluate(images, labels)
    assert clock.readings == 0 and "too short to repay" in capsys.readouterr().err
    an_image = choose._PART_SAVED * 36 * (27 * 8 + 8 * 3) / CARD.processors
    monkeypatch.setattr(choose, "_MULTIPLY_ADDS_A_SECOND", 100 * an_image / choose._SECONDS_TO_CHECK)  # 100 repay it
    model.predict(images)
    assert not choose._outcomes
    model.engine.batch_size = 4
    next(model.stream(images.repeat(20, 0)))
    assert [outcome.launcher is not None for outcome in choose._outcomes.values()] == [True]


@pytest.mark.parametrize(
    ("began", "then", "says"),
    [
        ("fused", "too short", "Kernels: fused"),
        ("plain", "long enough", "plain modules, on which this run began"),
        ("plain", "switched on", "began on plain modules, and goes on with fused kernels"),
        ("fused", "switched off", "began on the fused GPU kernels, and goes on without them"),
    ],
)
def test_a_resumed_run_keeps_its_path_where_it_can(began, then, says, tmp_path, monkeypatch, capsys):
    real = Step.__call__
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Step, "__call__", lambda *given: signal.raise_signal(signal.SIGINT) or real(*given))
        if began == "fused":
            patch.setattr(choose, "_MULTIPLY_ADDS_A_SECOND", 1e-3)
        train(tmp_path / "run")
    as_a_new_process(), capsys.readouterr()
    if then == "long enough":
        monkeypatch.setattr(choose, "_MULTIPLY_ADDS_A_SECOND", 1e-3)
    if then.startswith("switched"):
        monkeypatch.setenv("NIN_KERNELS", then.split()[1])
    train(tmp_path / "run", resume=True)
    assert says in capsys.readouterr().err

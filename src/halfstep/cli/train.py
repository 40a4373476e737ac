"""`halfstep train`"""

from typing import TYPE_CHECKING, Any

import click

from halfstep.cli import options
from halfstep.console import show, show_json

if TYPE_CHECKING:
    from halfstep.training.callbacks import EvalResult
    from halfstep.training.run import Run


@click.command("train")
@options.model
@click.argument("data", required=False)
@click.option(
    "--backbone",
    metavar="NAME|FILE",
    help="For detector and classifier: a name on the Hugging Face hub, a .safetensors file, or "
    "random.  [default: timm/resnet18.a1_in1k]",
)
@options.count("--epochs", help="Passes over the training images.")
@options.count("--iterations", help="Updates, which the schedule is fitted to.  [default: model's]")
@options.number("--minutes", help="Wall time for the whole run, which the schedule is fitted to.")
@options.folder("--out", help="The run folder.  [default: a new one in runs/]")
@options.switch("--resume", help="Continue the run in the folder, if there is one.")
@click.option(
    "--holdout/--no-holdout",
    default=True,
    help="If DATA has no validation split, keep a fifth of it to score on.",
)
@options.count("--batch", help="Images in one update.")
@options.count("--subdivisions", help="Micro-batches to accumulate in one update.")
@options.number("--lr", "rate", help="The learning rate that the schedule starts from.")
@options.whole(
    "--eval-every",
    "evaluate_every",
    help="Iterations between evaluations; 0 for the last only.  [default: a fifth of the run]",
)
@options.count("--checkpoint-every", help="Iterations between checkpoints.  [default: about 30 s]")
@options.precision
@options.choice(
    "--save-precision",
    of="fp32 fp16 bf16",
    help="What model.safetensors and model.caffemodel store.  [default: fp32]",
)
@options.whole("--cache-mb", help="Memory for keeping decoded images; 0 for none.  [default: 1024]")
@options.switch("--graph", help="Replay the network as CUDA graphs.")
@options.count(
    "--nproc",
    type=click.IntRange(1, 1024),
    help="Processes on this machine that share each batch. Leave it out under torchrun, mpiexec "
    "or srun.",
)
@options.compress("--compress")
@options.number("--compress-clip", help="Clip each element of a gradient before it is sent.")
@click.option(
    "--error-feedback/--no-error-feedback",
    help="Add what compression rounded away to the next gradient.",
)
@options.number("--bucket-mb", help="Gradients that are sent together.  [default: 25]")
@options.timeout("--timeout")
@options.names
@options.bits("--bit-depth")
@options.common
@click.pass_context
def command(context: click.Context, timeout: int, as_json: bool, **_: Any) -> None:
    """Train MODEL on DATA into a run folder.

    MODEL is detector or classifier, which fit a pretrained network and its recipe to DATA. Or it is
    a Darknet .cfg, a Caffe solver, a Halfstep .safetensors, mlp or cnn, and is resized to the
    classes of DATA. Without DATA, a Caffe net reads its own data layers.

    Ctrl-C saves a checkpoint, from which the same command with --resume goes on exactly.
    """
    from halfstep.training.command import train

    train(options.given(context), timeout, _show_json if as_json else _conclude, context.obj)


def _show_json(run: "Run", evaluation: "EvalResult") -> None:
    show_json(run.as_json(evaluation))


def _conclude(run: "Run", evaluation: "EvalResult") -> None:
    from halfstep.training.display import score_line

    total, best = run.trainer.total, run.best
    show(score_line(evaluation), style="bold")
    show(
        f"trained in {total.seconds:.1f} s ({total.waited:.1f} s waiting for data), "
        f"{total.images_per_second:,.1f} images/s; repairs: {total.repairs}, "
        f"skipped batches: {total.skipped}"
    )
    if total.sent:
        show(total.traffic())
    if total.waited > total.seconds / 2:
        show(
            "Loading data, not the network, limits this run. Leave it more cores (a lower "
            "--threads), or store the images smaller or on a faster disk."
        )
    darknet = [path.name for path in run.folder.darknet_files if path.exists()]
    show(
        f"wrote {run.folder.model}" + (f", and for Darknet {', '.join(darknet)}" if darknet else "")
    )
    if best.score is not None:
        score = f"{evaluation.headline[0]} {best.score:.2%}"
        show(f"wrote {run.folder.best}, from iteration {best.iteration}: {score}")
    if run.folder.caffemodel.exists():
        stored = "FLOAT16" if run.settings.save_precision == "fp16" else "FLOAT"
        show(f"wrote {run.folder.caffemodel}, with {stored} weights")
    if run.folder.report.exists():
        show(f"wrote {run.folder.report}")

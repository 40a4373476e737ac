"""`halfstep train`"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from halfstep.cli import options
from halfstep.console import note, progress, show, show_json
from halfstep.signals import Interrupted

if TYPE_CHECKING:
    from halfstep.distributed.process_group import ProcessGroup
    from halfstep.training.callbacks import EvalResult, StepMetrics
    from halfstep.training.run import Run
    from halfstep.training.trainer import Trainer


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
@options.folder("--out", help="The run folder.  [default: a new one in runs/]")
@options.switch("--resume", help="Continue the run in the folder, if there is one.")
@options.count("--batch", help="Images in one update.")
@options.count("--subdivisions", help="Passes that share the batch.")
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
def command(
    context: click.Context, out: Path | None, resume: bool, as_json: bool, **settings: Any
) -> None:
    """Train MODEL on DATA into a run folder.

    MODEL is detector or classifier, which fit a pretrained network and its recipe to DATA. Or it is
    a Darknet .cfg, a Caffe solver, a Halfstep .safetensors, mlp or cnn, and is resized to the
    classes of DATA. Without DATA, a Caffe net reads its own data layers.

    Ctrl-C saves a checkpoint, from which the same command with --resume goes on exactly.
    """
    from halfstep.data.names import read_names
    from halfstep.devices import select_rank_device
    from halfstep.distributed.job import run_on_all_ranks
    from halfstep.training.run import open_run

    graph, nproc, timeout = map(settings.pop, ("graph", "nproc", "timeout"))
    machine = options.take(settings, "device", "threads")
    settings["names"] = settings["names"] and tuple(read_names(settings["names"]))
    # Only what was typed, so that a resumed run keeps the rest of its settings.
    given = {
        name: str(value) if isinstance(value, Path) else value
        for name, value in settings.items()
        if context.get_parameter_source(name) is not ParameterSource.DEFAULT
    }

    def work(group: "ProcessGroup") -> None:
        chosen = select_rank_device(group, **machine)
        with open_run(out, given, chosen, resume=resume, graph=graph, group=group) as run:
            _introduce(run, resume or group.restarted)
            try:
                _train(run)
            except Interrupted:
                note(f"Saved a checkpoint. To go on from it, add --out {run.folder.path} --resume.")
                raise
            with progress("evaluating") as bar:
                evaluation = run.finish(bar)
        if as_json:
            show_json(run.as_json(evaluation))
        else:
            _conclude(run, evaluation)

    hint = "--resume goes on from the last checkpoint."
    run_on_all_ranks(work, context.obj, nproc, timeout, flag="--nproc", hint=hint, resumes=True)


def _introduce(run: "Run", resume: bool) -> None:
    from halfstep.training.schedule import describe

    trainer, recipe = run.trainer, run.trainer.recipe
    parameters = sum(tensor.numel() for tensor in trainer.network.parameters())
    passes = f" in {recipe.subdivisions} passes" if recipe.subdivisions > 1 else ""
    epochs = run.last * recipe.batch / len(run.training)
    if trainer.iteration:
        state = f", resumed after iteration {trainer.iteration}"
    else:
        state = ", from the beginning" if resume else ""
    note(f"run        {run.folder.path}{state}")
    note(f"report     {run.folder.report}")
    note(f"model      {run.settings.model}, {parameters:,} parameters, on {trainer.device}")
    note(
        f"data       {len(run.training):,} images of {len(run.training.names)} classes; "
        f"{len(run.held_out):,} to score on ({run.held_out.split})"
    )
    note(
        f"length     {run.last:,} iterations of {recipe.batch} images{passes}, {epochs:.2f} epochs"
    )
    if trainer.group.size > 1:
        note(f"ranks      {trainer.parallelism}")
    note(f"rate       {describe(recipe.schedule)}")


def _train(run: "Run") -> None:
    from halfstep.training.callbacks import Callback

    class Display(Callback):
        smoothed: float | None = None

        def on_step(self, trainer: "Trainer", step: "StepMetrics") -> None:
            if step.is_first:  # Only now has the plan seen the layers' shapes.
                note(f"precision  {trainer.describe_precision()}")
            if (loss := step.loss) is not None:
                self.smoothed = loss if self.smoothed is None else 0.9 * self.smoothed + 0.1 * loss
                speed = trainer.total.images_per_second
                bar(step.iteration, status=f"loss {self.smoothed:.4g}, {speed:,.0f} images/s")

        def on_evaluation(self, trainer: "Trainer", evaluation: "EvalResult") -> None:
            note(_line(evaluation))

    with progress("training", run.last, done=run.trainer.iteration) as bar:
        run.train([Display()])


def _line(evaluation: "EvalResult") -> str:
    label, score = evaluation.headline
    line, training = f"iteration {evaluation.iteration}: {label} {score:.2%}", evaluation.training
    if training.loss is not None:
        line += f"; training loss {training.loss:.4g}"
    if training.accuracy is not None:
        line += f", accuracy {training.accuracy:.2%}"
    return line


def _conclude(run: "Run", evaluation: "EvalResult") -> None:
    total = run.trainer.total
    show(_line(evaluation), style="bold")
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
    if run.folder.caffemodel.exists():
        stored = "FLOAT16" if run.settings.save_precision == "fp16" else "FLOAT"
        show(f"wrote {run.folder.caffemodel}, with {stored} weights")
    if run.folder.report.exists():
        show(f"wrote {run.folder.report}")

"""What is measured, at what size, and in which order."""

from dataclasses import dataclass

from benchmarks.cuda.report import DARKNET


@dataclass(frozen=True)
class Settings:
    """The defaults are Darknet's comparison."""

    device: str = "cuda"
    size: int = 416
    narrow: int = 1
    batch: int = 64
    subdivisions: int = 4
    seconds: float = 0.7
    """Of timing, for each contender."""
    warm_up: int = 3
    compiler: str = "inductor"
    resnet_size: int = 224
    demo_images: tuple[int, int] = (512, 512)
    """To train on and to score on."""
    demo_iterations: int | None = None
    """None: as `halfstep demo`."""
    threads: tuple[int, ...] = (1, 2, 4, 8, 16)
    pretend: bool = False
    """Whether the GPU is the tests' pretend one. Times then mean nothing."""


REHEARSAL = Settings(
    size=64,
    narrow=16,
    batch=4,
    subdivisions=2,
    seconds=0,
    warm_up=1,
    resnet_size=64,
    demo_images=(16, 4),
    demo_iterations=3,
    pretend=True,
)


@dataclass(frozen=True)
class Job:
    """Contenders that share one process."""

    model: str
    task: str
    names: tuple[str, ...]
    limit: float

    @property
    def part(self) -> str:
        return "compile" if self.names[0].startswith("compile") else self.task


def all_jobs(settings: Settings) -> list[Job]:
    """What the floors need comes first. `torch.compile` gets the rest, quickest builds first."""
    # Halfstep is built before the others, so that its build time includes cuDNN's search.
    # Their limits only catch a hang: a job that is stopped loses its floor.
    stock, models = ("fp32", "tf32", "amp"), list(DARKNET)[-1 if settings.pretend else 0 :]
    on_cpu = tuple(f"{way}-{n}" for n in settings.threads for way in ("halfstep", "onnxruntime"))
    compiled = [] if settings.pretend else models[::-1]
    return [
        *(Job(model, "inference", ("halfstep", *stock), 80) for model in models),
        *(Job(model, "training", ("halfstep-graph", "halfstep", *stock), 140) for model in models),
        Job("resnet-50", "loop", ("halfstep", "fp32", "amp"), 90),
        *(Job("demo", "demo", (precision,), 70) for precision in ("fp32", "auto")),
        Job(models[0], "cpu", on_cpu, 100),
        *(Job(model, "inference", ("compile",), 70) for model in compiled),
        *(Job(model, "training", ("compile",), 110) for model in compiled),
        *(Job(model, "inference", ("compile-autotune",), 150) for model in compiled),
    ]

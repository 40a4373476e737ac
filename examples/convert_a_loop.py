"""An ordinary training loop, converted to mixed precision. The data is synthetic."""

import torch
from torch import nn

import halfstep

torch.manual_seed(0)
patterns, labels = torch.randn(4, 3, 16, 16), torch.arange(256) % 4
images = patterns[labels] + torch.randn(256, 3, 16, 16)
loader = list(zip(images.split(32), labels.split(32), strict=True))

model = nn.Sequential(
    *(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
    *(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()),
    *(nn.AvgPool2d(4), nn.Flatten(), nn.Linear(1024, 4)),
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
criterion = nn.CrossEntropyLoss()

stepper = halfstep.prepare(model, optimizer, "auto")  # New.
for epoch in range(4):
    for x, y in loader:
        # In place of zero_grad(), the forward pass, backward() and optimizer.step().
        result = stepper.step(lambda: criterion(model(x), y))  # noqa: B023
    print(f"epoch {epoch}: loss {result.loss:.4f}")

print(halfstep.audit(model, x, loss=lambda output: criterion(output, y)))

"""A small Apex program, whole and in two files."""

TRAIN = """\
import torch
from apex import amp

model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model, optimizer = amp.initialize(model, optimizer, opt_level="O2")
for batch in torch.randn(3, 8, 4):
    loss = model(batch).square().mean()
    with amp.scale_loss(loss, optimizer) as scaled_loss:
        scaled_loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""

_SETUP, _, _LOOP = TRAIN.partition("for batch")
IN_TWO_FILES = {
    "main.py": f"from loop import fit\n{_SETUP}fit(model, optimizer)\n",
    "loop.py": "import torch\nfrom apex import amp\n\ndef fit(model, optimizer):\n    for batch"
    + _LOOP.replace("\n    ", "\n        "),
}

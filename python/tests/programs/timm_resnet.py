"""Trains and runs a small ResNet, then runs it with the algorithms that cuDNN finds fastest."""

import timm
import torch
from reporting import digest, report, requested, start
from torch.nn.functional import cross_entropy

start()
torch.backends.cudnn.allow_tf32 = False
model = timm.create_model("test_resnet", num_classes=10, zero_init_last=False).to("cuda")
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
images, labels = torch.randn(16, 3, 96, 96).to("cuda"), torch.randint(10, (16,)).to("cuda")

for _ in range(3):
    cross_entropy(model(images), labels).backward()
    optimizer.step()
    optimizer.zero_grad()
model.eval()
with torch.inference_mode():
    same = {"logits": digest([model(images)]), "weights": digest(model.state_dict().values())}
same |= requested()

# The batch has a new size, since cuDNN's choices are remembered for each shape.
torch.use_deterministic_algorithms(False)
torch.backends.cudnn.benchmark = True
logits = model(images[:8])
cross_entropy(logits, labels[:8]).backward()
gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
report(same, logits=logits.flatten().tolist(), gradient_norm=gradient.norm().item())

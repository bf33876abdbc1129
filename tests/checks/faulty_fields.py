"""Fields with a planted fault each. A comment on the faulty line gives its code, and the tensor's name.

`device` is the device to ask for and `dtype` the dtype to run in.
A state is of shape (rows, 2), and positive.
"""

import math

import numpy as np
import torch
from torch import nn

RATES = torch.tensor([0.3, 0.7])
TABLE = {"decay": torch.tensor([0.3, 0.7])}
NUMPY_RATES = np.array([0.3, 0.7], dtype=np.float32)


class Field(nn.Module):
    device = "cuda"
    dtype = "float32"

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(2, 2)


class Global(Field):
    def forward(self, t, y):
        return self.net(y) * RATES  # device-mismatch RATES


class GlobalInDict(Field):
    def forward(self, t, y):
        return self.net(y) * TABLE["decay"]  # device-mismatch TABLE['decay']


def damp(y):
    return y * RATES  # device-mismatch RATES


class GlobalInHelper(Field):
    def forward(self, t, y):
        return self.net(damp(y))


class PlainAttribute(Field):
    def __init__(self):
        super().__init__()
        self.scale = torch.tensor([0.1, 0.2])

    def forward(self, t, y):
        scaled = y * self.scale  # device-mismatch self.scale
        return self.net(scaled) + self.scale


class DerivedFromAttribute(PlainAttribute):
    def forward(self, t, y):
        doubled = 2 * self.scale.exp()
        return self.net(y) * doubled  # device-mismatch self.scale


class TwoAttributesOnTwoLines(PlainAttribute):
    def __init__(self):
        super().__init__()
        self.shift = torch.ones(2)

    def forward(self, t, y):
        scaled = self.net(y) * self.scale  # device-mismatch self.scale
        return scaled + self.shift  # device-mismatch self.shift


class MatrixAttribute(Field):
    def __init__(self):
        super().__init__()
        self.coupling = torch.eye(2)

    def forward(self, t, y):
        return self.net(y) @ self.coupling.T  # device-mismatch self.coupling


class MadeInForward(Field):
    def forward(self, t, y):
        push = torch.ones(len(y), 2)
        return self.net(y) + push  # device-mismatch push


class LiteralInForward(Field):
    def forward(self, t, y):
        return self.net(y) * torch.tensor([1.0, -1.0])  # device-mismatch


class LegacyConstructor(Field):
    def forward(self, t, y):
        return self.net(y) * torch.Tensor([1.0, -1.0])  # device-mismatch


class OneElementIsNoScalar(Field):
    def forward(self, t, y):
        return self.net(y) * torch.ones(1)  # device-mismatch


class CastToCpuType(Field):
    def forward(self, t, y):
        mask = (y > 0).type(torch.FloatTensor)  # host-sync
        return self.net(y) * mask  # device-mismatch mask


class FilledOnTheCpu(Field):
    def forward(self, t, y):
        rates = torch.zeros(len(y), 2)  # device-mismatch rates
        rates[:, 0] = self.net(y)[:, 1]  # host-sync
        return rates


class NumpyReadsTheState(Field):
    def forward(self, t, y):
        wave = np.sin(y.detach().numpy())  # device-mismatch y
        return self.net(y) + torch.as_tensor(wave, device=y.device)  # host-sync


class NumpyRoundTrip(Field):
    def forward(self, t, y):
        values = y.detach().cpu().numpy()  # host-sync y
        wave = torch.from_numpy(np.sin(values))
        return self.net(y) + wave  # device-mismatch wave


class NumpyArrayAsOperand(Field):
    def forward(self, t, y):
        return self.net(y.detach() * NUMPY_RATES)  # device-mismatch y


class UnregisteredLayers(Field):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2)]

    def forward(self, t, y):
        for layer in self.layers:
            y = layer(y)  # device-mismatch self.layers
        return self.net(y)


class UnregisteredParameters(Field):
    def __init__(self):
        super().__init__()
        self.gains = {"a": nn.Parameter(torch.ones(2))}

    def forward(self, t, y):
        return self.net(y) * self.gains["a"]  # device-mismatch self.gains


class StencilOfScalars(Field):
    def forward(self, t, y):
        edge = torch.tensor(0.0)
        weights = torch.stack([edge, self.net.bias[1] - self.net.bias[0]])  # device-mismatch edge
        return y * weights


class PaddedWithCpuZeros(Field):
    def forward(self, t, y):
        return torch.cat([self.net(y)[:, 1:], torch.zeros(len(y), 1)], dim=1)  # device-mismatch


class AccumulatesIntoCpuScalar(Field):
    def forward(self, t, y):
        total = torch.tensor(0.0)
        total += self.net.bias.sum()  # device-mismatch total
        return y * total


class DeviceIndexIntoCpuTable(Field):
    def forward(self, t, y):
        return self.net(y) * RATES[(y > 1).long()]  # device-mismatch RATES


class CpuIndexInGather(Field):
    def forward(self, t, y):
        order = torch.tensor([1, 0])
        return self.net(y).index_select(1, order)  # device-mismatch order


class CpuGenerator(Field):
    def forward(self, t, y):
        noise = torch.rand(2, generator=torch.Generator().manual_seed(0), device=y.device)  # device-mismatch
        return self.net(y) + noise


class NamesCuda(Field):
    device = "mps"

    def forward(self, t, y):
        return self.net(y) + torch.ones(2).cuda()  # device-mismatch


class CpuConstantInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.ones(2)  # device-mismatch


class MismatchOnlyInBackward(Field):
    def forward(self, t, y):
        return CpuConstantInBackward.apply(self.net(y))


class NumpyInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(gradient.cpu().numpy())  # device-mismatch


class ReturnsACpuGradient(Field):
    def forward(self, t, y):
        return NumpyInBackward.apply(self.net(y))


class DoubleOnMps(Field):
    device = "mps"

    def forward(self, t, y):
        precise = self.net(y).double()  # unsupported-dtype
        return (precise.sin() * y).float()


class NumpyDoublesMovedToMps(Field):
    device = "mps"

    def forward(self, t, y):
        rates = torch.from_numpy(np.array([0.3, 0.7])).to(y.device, non_blocking=True)  # unsupported-dtype
        return (self.net(y) * rates).to(y.dtype)


class DoubleInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.double().float()  # unsupported-dtype


class DoubleOnlyInBackward(Field):
    device = "mps"

    def forward(self, t, y):
        return DoubleInBackward.apply(self.net(y))


class EigenvectorsOnMps(Field):
    device, kernel = "mps", "linalg_eig"

    def forward(self, t, y):
        vectors = torch.linalg.eig(self.net.weight.detach())[1]  # unsupported-dtype
        return self.net(y) @ vectors.real


class MatrixExponentialOnMps(Field):
    device, kernel = "mps", "linalg_matrix_exp"

    def forward(self, t, y):
        return y @ torch.linalg.matrix_exp(self.net.weight)  # unsupported-dtype


class SilentPromotion(Field):
    device = "cpu"

    def __init__(self):
        super().__init__()
        self.rates = torch.from_numpy(np.array([0.3, 0.7]))

    def forward(self, t, y):
        damped = self.net(y) * self.rates  # unsupported-dtype self.rates
        return (damped + y).to(y.dtype)


class SilentTruncation(Field):
    device = "cpu"
    dtype = "float64"

    def forward(self, t, y):
        rates = torch.zeros(len(y), 2, dtype=torch.float32, device=y.device)
        rates[:, 0] = self.net(y)[:, 1]  # unsupported-dtype rates
        return rates.to(y.dtype)


class ReturnsAnotherDtype(Field):
    device = "cpu"
    dtype = "float64"

    def forward(self, t, y):
        return self.net(y).float()  # unsupported-dtype


class MatmulOfTwoDtypes(Field):
    device = "cpu"

    def __init__(self):
        super().__init__()
        self.coupling = torch.from_numpy(np.eye(2))

    def forward(self, t, y):
        return self.net(y) @ self.coupling  # unsupported-dtype self.coupling


class MovedAtEachCall(Field):
    def forward(self, t, y):
        rates = self.net(y) * y.new_tensor([0.1, 0.2])  # host-sync
        rates = rates + torch.tensor(0.5, device=y.device)  # host-sync
        rates = rates + torch.as_tensor(NUMPY_RATES, dtype=y.dtype, device=y.device)  # host-sync
        rates = rates + y.new_empty(2).copy_(torch.ones(2))  # host-sync
        return rates * torch.ones(2).to(y)  # host-sync


class ScalarsWhereNoneIsRead(Field):
    def forward(self, t, y):
        low, step = torch.tensor(0.1), torch.tensor(0.5)
        rates = self.net(y).lerp(y, step).addcmul(y, step).maximum(low)
        return rates.clamp(min=low)  # device-mismatch low


class ScalarAsEndOfLerp(Field):
    def forward(self, t, y):
        end = torch.tensor(2.0)
        return self.net(y).lerp(end, y)  # device-mismatch end


class SingularValuesOnMps(Field):
    device, dtype, kernel = "mps", "float32", "_linalg_svd.U"

    def forward(self, t, y):
        weight = self.net.weight
        rates = y @ torch.linalg.pinv(weight) * torch.linalg.svd(weight).S
        rates = rates * torch.linalg.cond(weight)  # unsupported-dtype
        rates = rates * torch.linalg.matrix_norm(weight, 2)  # unsupported-dtype
        return rates * torch.linalg.svdvals(weight)  # unsupported-dtype


class Item(Field):
    def forward(self, t, y):
        return self.net(y) * math.cos(t.item())  # host-sync t


class Branch(Field):
    def forward(self, t, y):
        if t > 0.5:  # host-sync
            return -self.net(y)
        return self.net(y)


class Float(Field):
    def forward(self, t, y):
        return self.net(y) * float(t)  # host-sync t


class ToList(Field):
    def forward(self, t, y):
        return self.net(y) * self.net.bias.tolist()[0]  # host-sync self.net.bias


class TensorOfDeviceScalars(Field):
    def forward(self, t, y):
        return self.net(y) * torch.tensor([t, t], device=y.device)  # host-sync


class BooleanMask(Field):
    def forward(self, t, y):
        rates = self.net(y).clone()
        rates[y > 1] *= 2  # host-sync rates
        return rates


class LoopOverRowNumbers(Field):
    def forward(self, t, y):
        return torch.stack([self.net(y[row]) for row in range(len(y))])  # host-sync y


class LoopOverRows(Field):
    def forward(self, t, y):
        rates = []
        for row in y:  # host-sync y
            rates.append(self.net(row))
        return torch.stack(rates)


class LoopOverElements(Field):
    def forward(self, t, y):
        wide, total = self.net(y).repeat(1, 20), 0
        for column in range(40):
            total = total + wide[:, column, None]  # host-sync wide
        return y * total / 40


class DivisionByZero(Field):
    device = "cpu"

    def forward(self, t, y):
        gap = torch.relu(y - 100)
        return self.net(y) / gap  # non-finite


class LogarithmOfNegative(Field):
    device = "cpu"

    def forward(self, t, y):
        harmless = torch.where(y < 0, torch.sqrt(-y.detach()), 0)
        level = torch.log(y - 100)  # non-finite
        return self.net(harmless + level)


class LengthOfZeroVector(Field):
    device = "cpu"

    def forward(self, t, y):
        velocity = self.net(y) * 0
        speed = torch.sqrt((velocity**2).sum(-1, keepdim=True))  # non-finite
        return -y * speed


class UntakenBranch(Field):
    device = "cpu"

    def forward(self, t, y):
        level = self.net(y) - 100
        root = torch.sqrt(level)  # non-finite
        return torch.where(level > 0, root, -y)


class Overflow(Field):
    device = "cpu"

    def forward(self, t, y):
        return self.net(y) * torch.exp(y + 1000)  # non-finite

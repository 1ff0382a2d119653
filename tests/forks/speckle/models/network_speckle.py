from torch import nn


class Net(nn.Module):
    def __init__(self, nc=32, gain=1.0):
        super().__init__()
        self.gain = gain
        self.head, self.tail = nn.Conv2d(1, nc, 3, padding=1), nn.Conv2d(nc, 1, 3, padding=1)
        self.between = nn.Sequential(nn.ReLU(), nn.Dropout(0.1))

    def forward(self, x):
        return x + self.gain * self.tail(self.between(self.head(x)))

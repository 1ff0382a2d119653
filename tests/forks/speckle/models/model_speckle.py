import torch

from models.model_base import ModelBase
from models.select_network import define_G


class Despeckler(ModelBase):
    """Like most in KAIR's line, it steps by itself, and saves no optimiser."""

    def __init__(self, opt):
        super().__init__(opt)
        self.netG = self.model_to_device(define_G(opt))

    def init_train(self):
        self.load()
        self.G_optimizer = torch.optim.Adam(self.netG.parameters(), self.opt["train"]["G_optimizer_lr"])
        self.schedulers.append(torch.optim.lr_scheduler.MultiStepLR(self.G_optimizer, [3], 0.5))
        self.log_dict, self.usual_loss = {}, 1.0

    def load(self):
        if self.opt["path"]["pretrained_netG"]:
            self.load_network(self.opt["path"]["pretrained_netG"], self.netG)

    def save(self, iter_label):
        self.save_network(self.save_dir, self.netG, "G", iter_label)

    def feed_data(self, data):
        self.L, self.H = data["L"].to(self.device), data["H"].to(self.device)

    def optimize_parameters(self, current_step):
        self.G_optimizer.zero_grad()
        self.E = self.netG(self.L)
        loss = (self.E - self.H).abs().mean() + 0.1 * self.roughness(self.E)
        (loss / self.usual_loss).backward()
        self.G_optimizer.step()
        self.usual_loss = 0.5 * (self.usual_loss + loss.item())
        self.log_dict["G_loss"] = loss.item()

    def test(self):
        self.netG.eval()
        with torch.no_grad():
            self.E = self.netG(self.L)
        self.netG.train()

    def current_log(self):
        return self.log_dict

    def current_visuals(self):
        return {"L": self.L[0].cpu(), "E": self.E[0].cpu(), "H": self.H[0].cpu()}

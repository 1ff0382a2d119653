import torch


class ModelBase:
    def __init__(self, opt):
        self.opt, self.is_train = opt, opt["is_train"]
        self.save_dir = opt["path"]["models"]
        self.device = torch.device("cuda")
        self.schedulers = []

    def model_to_device(self, network):
        return torch.nn.DataParallel(network.to(self.device))

    def save_network(self, save_dir, network, network_label, iter_label):
        torch.save(getattr(network, "module", network).state_dict(), f"{save_dir}/{iter_label}_{network_label}.pth")

    def load_network(self, load_path, network, strict=True):
        getattr(network, "module", network).load_state_dict(torch.load(load_path), strict)

    def roughness(self, image):
        return image.diff(dim=-1).abs().mean()

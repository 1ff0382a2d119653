import json
import os


def parse(opt_path, is_train=True):
    with open(opt_path) as file:
        opt = json.loads("\n".join(line.partition("//")[0] for line in file))
    opt.update(opt_path=opt_path, is_train=is_train)
    opt["netG"].setdefault("gain", 0.5)
    for name, block in opt["datasets"].items():
        block.update(phase=name.split("_")[0], n_channels=opt["n_channels"])
    run = os.path.join(opt["path"]["root"], opt["task"])
    opt["path"].update(task=run, log=run, models=os.path.join(run, "models"), images=os.path.join(run, "images"))
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, opt["gpu_ids"]))
    print("export CUDA_VISIBLE_DEVICES")
    return opt

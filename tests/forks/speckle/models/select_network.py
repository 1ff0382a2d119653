def define_G(opt):
    section = opt["netG"]
    if section["net_type"] == "dncnn":
        from models.network_speckle import Net

        return Net(nc=section["width"], gain=section["gain"])
    else:
        raise NotImplementedError(f"no network {section['net_type']}")

def define_Dataset(dataset_opt):
    name = dataset_opt["dataset_type"]
    if name == "dncnn":
        from data.dataset_speckle import Speckled

        return Speckled(dataset_opt)
    else:
        raise NotImplementedError(f"no dataset {name}")

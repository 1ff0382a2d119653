def define_Model(opt):
    if opt["model"] == "plain":
        from models.model_speckle import Despeckler

        return Despeckler(opt)
    else:
        raise NotImplementedError(f"no model {opt['model']}")

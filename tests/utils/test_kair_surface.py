"""The names that scripts written for KAIR import, and two such scripts."""

import ast
import importlib
import inspect
import json
import logging
import os
import re

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from data.select_dataset import define_Dataset
from models.network_dncnn import DnCNN
from models.select_model import define_Model
from tests.support.setups import SETUPS
from utils import utils_dist, utils_logger, utils_model
from utils import utils_image as util
from utils import utils_option as option

_SR = "nb=16, upscale=4, act_mode='R', upsample_mode='upconv'"
_UNET = "nc=[64, 128, 256, 512], nb={}, act_mode='R', downsample_mode='strideconv', upsample_mode='convtranspose'"
_SPLIT = "(model, L, refield=32, min_size=256, sf=1, modulo=1)"
_VGG = "feature_layer=[2, 7, 16, 25, 34]"
_LAST = "find_last_checkpoint(save_dir, net_type='G', pretrained_path=None)"

# Ours may take further arguments after these, and have defaults where these have none.
SIGNATURES = {
    "data.select_dataset": "define_Dataset(dataset_opt)",
    "models.select_model": "define_Model(opt)",
    "models.select_network": """define_G(opt); define_D(opt); define_F(opt, use_bn=False)
        init_weights(net, init_type='xavier_uniform', init_bn_type='uniform', gain=1)""",
    "models.model_base": """ModelBase(opt); ModelBase.update_learning_rate(self, n)
        ModelBase.model_to_device(self, network); ModelBase.get_bare_model(self, network)
        ModelBase.requires_grad(self, model, flag=True); ModelBase.update_E(self, decay=0.999)
        ModelBase.save_network(self, save_dir, network, network_label, iter_label)
        ModelBase.load_network(self, load_path, network, strict=True, param_key='params')
        ModelBase.save_optimizer(self, save_dir, optimizer, optimizer_label, iter_label)
        ModelBase.load_optimizer(self, load_path, optimizer)
        ModelBase.describe_network(self, network); ModelBase.describe_params(self, network)""",
    "models.model_plain": """ModelPlain(opt); ModelPlain.save(self, iter_label); ModelPlain.testx8(self)
        ModelPlain.feed_data(self, data, need_H=True); ModelPlain.optimize_parameters(self, current_step)
        ModelPlain.current_visuals(self, need_H=True); ModelPlain.current_results(self, need_H=True)""",
    "models.model_plain2": "ModelPlain2(opt); ModelPlain2.feed_data(self, data, need_H=True)",
    "models.model_plain4": "ModelPlain4(opt); ModelPlain4.feed_data(self, data, need_H=True)",
    "models.model_gan": "ModelGAN(opt); ModelGAN.optimize_parameters(self, current_step)",
    "models.loss": f"""CharbonnierLoss(eps=1e-9); CharbonnierLoss.forward(self, x, y); TVLoss(tv_loss_weight=1)
        GANLoss(gan_type, real_label_val=1.0, fake_label_val=0.0); GANLoss.forward(self, input, target_is_real)
        PerceptualLoss({_VGG}, weights=[0.1, 0.1, 1, 1, 1], lossfn_type='l1', use_input_norm=True, use_range_norm=False)
        PerceptualLoss.forward(self, x, gt); VGGFeatureExtractor({_VGG}, use_input_norm=True, use_range_norm=False)""",
    "models.loss_ssim": """SSIMLoss(window_size=11, size_average=True); SSIMLoss.forward(self, img1, img2)
        ssim(img1, img2, window_size=11, size_average=True)""",
    "models.network_dncnn": """DnCNN(in_nc=1, out_nc=1, nc=64, nb=17, act_mode='BR'); IRCNN(in_nc=1, out_nc=1, nc=64)
        FDnCNN(in_nc=2, out_nc=1, nc=64, nb=20, act_mode='R')""",
    "models.network_ffdnet": "FFDNet(in_nc=1, out_nc=1, nc=64, nb=15, act_mode='R'); FFDNet.forward(self, x, sigma)",
    "models.network_srmd": "SRMD(in_nc=19, out_nc=3, nc=128, nb=12, upscale=4, act_mode='R', "
    "upsample_mode='pixelshuffle')",
    "models.network_dpsr": f"MSRResNet_prior(in_nc=4, out_nc=3, nc=96, {_SR})",
    "models.network_msrresnet": f"""MSRResNet0(in_nc=3, out_nc=3, nc=64, {_SR})
        MSRResNet1(in_nc=3, out_nc=3, nc=64, {_SR})""",
    "models.network_rrdb": "RRDB(in_nc=3, out_nc=3, nc=64, nb=23, gc=32, upscale=4, act_mode='L', "
    "upsample_mode='upconv')",
    "models.network_rrdbnet": "RRDBNet(in_nc=3, out_nc=3, nf=64, nb=23, gc=32, sf=4)",
    "models.network_imdn": "IMDN(in_nc=3, out_nc=3, nc=64, nb=8, upscale=4, act_mode='L', "
    "upsample_mode='pixelshuffle', negative_slope=0.05)",
    "models.network_unet": f"UNetRes(in_nc=3, out_nc=3, {_UNET.format(4)}, bias=True)",
    "models.network_usrnet": f"USRNet(n_iter=8, h_nc=64, in_nc=4, out_nc=3, {_UNET.format(2)})",
    "models.network_discriminator": """Discriminator_VGG_96(in_nc=3, base_nc=64, ac_type='BL')
        Discriminator_VGG_128(in_nc=3, base_nc=64, ac_type='BL'); Discriminator_VGG_128_SN()
        Discriminator_VGG_192(in_nc=3, base_nc=64, ac_type='BL'); Discriminator_UNet(input_nc=3, ndf=64)
        Discriminator_PatchGAN(input_nc=3, ndf=64, n_layers=3, norm_type='spectral')""",
    "utils.utils_option": f"""parse(opt_path, is_train=True); dict_to_nonedict(opt); save(opt); get_timestamp()
        dict2str(opt, indent_l=1); {_LAST}""",
    "utils.utils_logger": "logger_info(logger_name, log_path='default_logger.log'); "
    "logger_print(log_path='default.log'); log()",
    "utils.utils_dist": """init_dist(launcher, backend='nccl'); get_dist_info(); get_rank(); get_world_size()
        master_only(func); reduce_sum(tensor); gather_grad(params); all_gather(data); reduce_loss_dict(loss_dict)""",
    "utils.utils_bnorm": "merge_bn(model); tidy_sequential(model); add_bn(model); deleteLayer(model, layer_type)",
    "utils.utils_regularizers": "regularizer_orth(m); regularizer_orth2(m); regularizer_clip(m)",
    "utils.utils_model": f"""{_LAST}; describe_model(model); info_model(model); print_model(model)
        describe_params(model); info_params(model); print_params(model); test(model, L)
        test_mode(model, L, mode=0, refield=32, min_size=256, sf=1, modulo=1); test_pad(model, L, modulo=16, sf=1)
        test_split{_SPLIT}; test_split_fn{_SPLIT}
        test_onesplit{_SPLIT}; test_split_x8{_SPLIT}; test_x8(model, L, modulo=1, sf=1)""",
    "utils.utils_image": """get_image_paths(dataroot); imread_uint(path, n_channels=3); read_img(path)
        imsave(img, img_path); imwrite(img, img_path); imssave(imgs, img_path); is_image_file(filename)
        mkdir(path); mkdirs(paths); mkdir_and_rename(path); get_timestamp(); todevice(x_list, device)
        uint2single(img); single2uint(img); uint162single(img); single2uint16(img); uint2tensor3(img); uint2tensor4(img)
        single2tensor3(img); single2tensor4(img); tensor2uint(img); tensor2single(img); tensor2single3(img)
        calculate_psnr(img1, img2, border=0); calculate_ssim(img1, img2, border=0)
        calculate_psnrb(img1, img2, border=0); modcrop(img_in, scale); shave(img_in, border=0)
        augment_img(img, mode=0); augment_img_np3(img, mode=0); augment_img_tensor4(img, mode=0)
        augment_img_tensor(img, mode=0); augment_imgs(img_list, hflip=True, rot=True)
        imresize_np(img, scale, antialiasing=True); imresize(img, scale, antialiasing=True)
        rgb2ycbcr(img, only_y=True); bgr2ycbcr(img, only_y=True); ycbcr2rgb(img)
        channel_convert(in_c, tar_type, img_list); patches_from_image(img, p_size=512, p_overlap=64, p_max=800)
        imshow(x, title=None, cbar=False, figsize=None); surf(Z, cmap='rainbow', figsize=None)
        split_imageset(original_dataroot, taget_dataroot, n_channels=3, p_size=512, p_overlap=96, p_max=800)""",
    "utils.utils_sisr": """anisotropic_Gaussian(ksize=15, theta=3.141592653589793, l1=6, l2=6)
        shifted_anisotropic_Gaussian(k_size=[15, 15], scale_factor=[4, 4], min_var=0.6, max_var=10, noise_level=0)
        gen_kernel(k_size=[25, 25], scale_factor=[4, 4], min_var=0.6, max_var=12, noise_level=0)
        shift_pixel(x, sf, upper_left=True); imfilter_np(x, k); modcrop_np(img, sf)
        downsample_np(x, sf=3, center=False); upsample_np(x, sf=3, center=False); bicubic_degradation(x, sf=3)
        srmd_degradation(x, k, sf=3); dpsr_degradation(x, k, sf=3); classical_degradation(x, k, sf=3)
        pre_calculate(x, k, sf); data_solution(x, FB, FBC, F2B, FBFy, alpha, sf)""",
    "utils.utils_deblur": """fspecial(filter_type); fspecial_gaussian(hsize, sigma); blurkernel_synthesis(h=37, w=None)
        wrap_boundary_liu(img, img_size)""",
    "utils.utils_blindsr": """degradation_bsrgan(img, sf=4, lq_patchsize=72, isp_model=None)
        degradation_bsrgan_plus(img, sf=4, shuffle_prob=0.5, use_sharp=False, lq_patchsize=64, isp_model=None)""",
    "utils.utils_modelsummary": """get_model_flops(model, input_res, print_per_layer_stat=True, input_constructor=None)
        get_model_activation(model, input_res, input_constructor=None)""",
    "utils.utils_pnp": f"get_rho_sigma(sigma={2.55 / 255}, iter_num=15, modelSigma1=49.0, modelSigma2=2.55, w=1.0)",
    "utils.utils_mosaic": "mosaic_CFA_Bayer(RGB); dm_matlab(imgs)",
}
SWINIR_KEYWORDS = """SwinIR(img_size=64, in_chans=3, embed_dim=96, depths=[6, 6, 6, 6], num_heads=[6, 6, 6, 6],
    window_size=7, mlp_ratio=4, drop_path_rate=0.1, use_checkpoint=False, upscale=2, img_range=1, upsampler='',
    resi_connection='1conv')"""


def compare(module, text):
    """The names that `text` lists, the names that ours has, and the defaults that differ."""
    call, target = ast.parse(text.strip(), mode="eval").body, importlib.import_module(module)
    for name in ast.unparse(call.func).split("."):
        target = getattr(target, name)
    ours = inspect.signature(target).parameters
    defaults = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    differing = [name for name in ours if name in defaults and not np.array_equal(ours[name].default, defaults[name])]
    return [*(argument.id for argument in call.args), *defaults], list(ours), differing


@pytest.mark.parametrize("module", SIGNATURES)
def test_arguments_keep_their_names_order_and_defaults(module):
    for text in re.split(r"[;\n]", SIGNATURES[module]):
        theirs, ours, differing = compare(module, text)
        assert ours[: len(theirs)] == theirs and not differing, text


def test_swinir_keeps_its_keywords():
    theirs, ours, differing = compare("models.network_swinir", SWINIR_KEYWORDS)
    assert set(theirs) <= set(ours) and not differing


def training_script(json_path, epochs):
    """A loop of the user's own, which knows only KAIR's names. Returns the model and its last validation score."""
    opt = option.parse(json_path, is_train=True)
    opt["dist"] = False
    opt["rank"], opt["world_size"] = utils_dist.get_dist_info()
    util.mkdirs(path for key, path in opt["path"].items() if "pretrained" not in key)
    step = 0
    for kind in ("G", "E", "D", "optimizerG", "optimizerD"):
        key = f"pretrained_{kind}" if len(kind) > 1 else f"pretrained_net{kind}"
        saved, opt["path"][key] = option.find_last_checkpoint(opt["path"]["models"], net_type=kind)
        step = max(step, saved)
    option.save(opt)
    opt = option.dict_to_nonedict(opt)
    name = os.path.abspath(opt["path"]["log"])  # a logger for each run, as the tests share one process
    utils_logger.logger_info(name, os.path.join(opt["path"]["log"], "train.log"))
    logger = logging.getLogger(name)
    logger.info(option.dict2str(opt))

    blocks = opt["datasets"]
    train_loader = DataLoader(define_Dataset(blocks["train"]), blocks["train"]["dataloader_batch_size"], drop_last=True)
    test_loader = DataLoader(define_Dataset(blocks["test"]), batch_size=1)
    model = define_Model(opt)
    model.init_train()
    logger.info(model.info_network())
    logger.info(model.info_params())

    for _ in range(epochs):
        for batch in train_loader:
            step += 1
            model.update_learning_rate(step)
            model.feed_data(batch)
            model.optimize_parameters(step)
            losses = " ".join(f"{key}: {value:.3e}" for key, value in model.current_log().items())
            logger.info(f"<iter:{step:8,d}, lr:{model.current_learning_rate():.3e}> {losses}")
    model.save(step)

    scores = []
    for batch in test_loader:
        model.feed_data(batch)
        model.test()
        visuals = model.current_visuals()
        E, H = util.tensor2uint(visuals["E"]), util.tensor2uint(visuals["H"])
        util.imsave(E, os.path.join(opt["path"]["images"], os.path.basename(batch["L_path"][0])))
        scores.append(util.calculate_psnr(E, H, border=opt["scale"]))
    return model, np.mean(scores)


@pytest.mark.parametrize("setup", ["plain", "plain2", "plain4", "gan"])
def test_a_training_script_resumes_and_its_run_goes_on_with_ours(project, monkeypatch, setup):
    changes = {**SETUPS[setup], "datasets.train.dataloader_batch_size": 2}
    assignments = [f"{key}={json.dumps(value)}" for key, value in changes.items()]
    project.replace(**option.read_layers(project.folder / "opt.json", assignments).values)
    monkeypatch.chdir(project.folder)
    training_script("opt.json", epochs=1)
    model, psnr = training_script("opt.json", epochs=1)

    updates = 4 // (project.options["train"].get("D_update_ratio") or 1)
    assert {int(state["step"]) for state in model.G_optimizer.state.values()} == {updates}
    assert model.netG.training and model.netG.module is model.get_bare_model(model.netG)
    assert "Params number" in (project.run() / "train.log").read_text(encoding="utf-8")
    ours = project.scores({"test.border": 1}, "--model_path", project.models() / "4_G.pth")
    assert ours["mean"]["psnr"] == pytest.approx(psnr, abs=1e-6)
    assert "Resuming from KAIR's step 4" in project.train().ok().text


@pytest.mark.parametrize("x8", [False, True])
def test_a_denoising_script_scores_as_main_test_does(project, x8):
    project.train().ok()
    model = DnCNN(in_nc=1, out_nc=1, nc=6, nb=3, act_mode="R")
    model.load_state_dict(torch.load(project.models() / "8_G.pth"), strict=True)
    model.eval().requires_grad_(False)

    scores = []
    for path in util.get_image_paths(str(project.folder / "test")):
        H = util.imread_uint(path, n_channels=1)
        L = util.uint2single(H)
        np.random.seed(seed=0)
        L += np.random.normal(0, 25 / 255, L.shape)
        E = util.tensor2uint(utils_model.test_mode(model, util.single2tensor4(L), mode=3 if x8 else 0))
        scores.append([util.calculate_psnr(E, H.squeeze(), border=0), util.calculate_ssim(E, H.squeeze(), border=0)])

    ours = project.scores({"test.x8": x8}, "--model_path", project.models() / "8_G.pth")["mean"]
    assert [ours["psnr"], ours["ssim"]] == pytest.approx(np.mean(scores, axis=0), abs=1e-4)

# A small file in BasicSR's format. It enlarges twice, and makes its inputs by bicubic reduction.
name: compact_x2
model_type: SRModel
scale: 2
num_gpu: auto
manual_seed: 0

datasets:
  train:
    type: ImageNetPairedDataset
    dataroot_gt: photos/train
    gt_size: 64
    use_hflip: true
    use_rot: true
    batch_size_per_gpu: 8
  val:
    name: photos
    type: ImageNetPairedDataset
    dataroot_gt: photos/test

network_g: {type: SRVGGNetCompact, num_feat: 24, num_conv: 4, upscale: 2}

train:
  total_iter: 2000
  ema_decay: 0.99
  optim_g: {type: Adam, lr: !!float 1e-3}
  scheduler: {type: CosineAnnealingRestartLR, periods: [2000], restart_weights: [1]}
  pixel_opt: {type: L1Loss}

val:
  val_freq: 500
  metrics:
    psnr: {type: calculate_psnr, crop_border: 2, test_y_channel: true}

"""What to say about a setting that does not exist. It may be a slip, or another trainer's name for one of ours."""

from collections.abc import Callable, Collection
from difflib import get_close_matches

from ddpm_trainer.config.section import key_for

_LEAST_SIMILARITY = 0.75  # by difflib, from 0 to 1. Below this, --vae passes for --eta.

_OTHER_NAMES = {
    "data": "train_data_dir instance_data_dir data_dir dataset dataset_name dataset_path dataroot folder images",
    "hf_config": "dataset_config_name",
    "image_size": "resolution size img_size sample_size crop_size",
    "flip": "random_flip flip_aug augment_horizontal_flip xflip mirror hflip",
    "class_conditional": "class_cond cond conditional num_classes",
    "condition_data": "conditioning_data_dir",
    "condition_dropout": "proportion_empty_prompts cond_drop_prob caption_dropout caption_dropout_rate",
    "out": "output_dir output outdir out_dir results_folder results_dir save_dir logdir logging_dir",
    "steps": "max_train_steps train_num_steps max_steps num_steps train_steps iterations iters",
    "epochs": "num_epochs num_train_epochs max_train_epochs max_epochs n_epochs",
    "batch_size": "train_batch_size per_device_train_batch_size global_batch_size batch bs",
    "accumulate": "gradient_accumulation_steps gradient_accumulate_every grad_accum_steps",
    "lr": "learning_rate train_lr",
    "group_lr": "text_encoder_lr unet_lr",
    "lr_schedule": "lr_scheduler",
    "warmup_steps": "lr_warmup_steps",
    "optimizer": "optimizer_type",
    "betas": "adam_betas adam_beta1 adam_beta2",
    "weight_decay": "adam_weight_decay",
    "clip_grad": "max_grad_norm grad_clip gradient_clip_val",
    "ema_decay": "ema_max_decay ema_rate use_ema",
    "save_every": "checkpointing_steps save_and_sample_every save_every_n_steps save_model_epochs save_interval",
    "sample_every": "validation_steps sample_every_n_steps save_images_epochs",
    "keep": "checkpoints_total_limit save_total_limit",
    "resume": "resume_from_checkpoint resume_checkpoint milestone checkpoint",
    "wandb": "report_to log_with logger",
    "score_samples": "calculate_fid num_fid_samples",
    "mixed_precision": "amp fp16 bf16 use_fp16 precision",
    "activation_checkpointing": "gradient_checkpointing",
    "widths": "dim dim_mults num_channels channel_mult block_out_channels",
    "network": "arch architecture",
    "prediction": "prediction_type",
    "noise_schedule": "beta_schedule ddpm_beta_schedule",
    "timesteps": "ddpm_num_steps diffusion_steps num_train_timesteps",
    "min_snr": "snr_gamma min_snr_gamma",
    "from_": "pretrained_model_name_or_path pretrained base_model model transfer",
    "vae": "pretrained_vae_model_name_or_path",
    "lora_rank": "rank network_dim lora",
    "from_lora": "network_weights",
    "shuffle_tags": "shuffle_caption",
    "keep_tags": "keep_tokens",
    "buckets": "enable_bucket",
    "cache_text": "cache_text_encoder_outputs",
    "folder_repeats": "repeats dataset_repeats num_repeats",
    "trigger_word": "trigger caption_prefix",
    "lora_alpha": "network_alpha",
    "class_data": "class_data_dir reg_data_dir with_prior_preservation",
    "prior_weight": "prior_loss_weight",
    "preview_prompts": "validation_prompt validation_prompts sample_prompts",
    "sampler": "scheduler solver",
    "sample_steps": "num_inference_steps ddpm_num_inference_steps sampling_timesteps ddim_steps",
    "eta": "ddim_eta ddim_sampling_eta",
    "guidance": "guidance_scale cfg_scale cfg cond_scale",
    "count": "num_samples num_images n_samples num_images_per_prompt num n",
    "class_": "label class_label",
    "image": "init_image init_img",
}
"""For our settings, the names in diffusers' scripts, denoising-diffusion-pytorch, kohya's scripts and the papers'."""

_NO_SETTING = {
    "milestone checkpoint ckpt": "To choose a milestone, name its file in place of the run, as RUN/model-3.pt.",
    "device gpu gpus num_gpus cuda cpu": "A GPU is used if there is one. `accelerate launch` chooses how many.",
    "num_workers dataloader_num_workers workers": "Images are decoded once into a cache, so there are no workers.",
    "center_crop": "Images are cropped at their centre by default.",
    "push_to_hub hub_model_id": "Write the model with `ddpm-trainer export`, and upload that folder with `hf upload`.",
}
"""What to do where other programs have a setting, and this command has none."""


def suggestion(name: str, known: Collection[str], spell: Callable[[str], str]) -> str:
    """Return a sentence about an unknown name, with a space before it, or "". `spell` writes one of the known keys."""
    key = key_for(name)
    meant = [ours for ours in known if key == ours or key in _OTHER_NAMES.get(ours, "").split()]
    advice = [sentence for names, sentence in _NO_SETTING.items() if key in names.split()]
    if not meant and advice:
        return f" {advice[0]}"
    meant = meant or get_close_matches(key, known, n=1, cutoff=_LEAST_SIMILARITY)
    return f" Did you mean {spell(meant[0])}?" if meant else ""

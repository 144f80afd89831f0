"""Private. The diffusion model, composed of a backbone, an objective, a codec and a conditioner; and sampling."""

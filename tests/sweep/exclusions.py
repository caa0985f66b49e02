"""The architectures that the sweep cannot run. Any other that does not build or run is a failure."""

_BY_REASON = {
    "it needs the package ai2-olmo": "mlx_lm.olmo",
    "it is a diffusion model, which takes no steps on a cache": "diffusion_gemma",
    "it is an encoder-decoder, which takes no prompt without an image": "nemotron_parse nemotron_parse_v3_5",
    "it is a decision model, which refuses to generate text": "d1_lfm3_omni d1_lfm3_vl",
    "it holds layers for other architectures": "mistral4",
    "it embeds, ranks or labels, and generates no text": """
        bert colidefics3 d1_omni embedding_gemma2 gemma3_embedding gliner2_5 granite_embedding_vision laya lfm2_colbert
        lfm2_embedding lfm2_encoder llama_bidirec llama_nemotron_vl_embedding minicpm_ocr_jev ministral3_embedding
        mistral_contrastive modernbert openai_privacy_filter qwen3_embedding qwen3_vl_embedding qwen_audio_jev siglip
        xlm_roberta""",
    "it is not a language model": """
        bonsai depth_pro_2 dinov2 ernie_image flux2 flux3 ideogram4 idol llada_image mage_flow ming_image minimax_h3
        minimax_h3_image moge3 moss_image nemotron_voicechat pp_doclayout_v3 qwen_image rfdetr rt_detr_v2 sam3 sam3_1
        sam3d_body sam3d_objects sapiens2 smolvla video_depth_anything yolo11 z_image""",
}
"""A name without a library is mlx-vlm's."""

EXCLUDED = {
    name if "." in name else f"mlx_vlm.{name}": reason for reason, names in _BY_REASON.items() for name in names.split()
}

ONLY_LIVE = {"mlx_vlm.mllama": "it hits only while it is live, since text leaves its cross-attention layers empty"}
"""Those whose caches the store refuses."""

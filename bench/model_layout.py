"""The GGUF keys and tensors that llama.cpp's converter makes of a config.json.

Only what costs time is kept exactly. Rotation factors are 1, and there is no multi-token-prediction layer.
"""

import math


class ConfigError(Exception):
    pass


class Config(dict):
    def __missing__(self, key):
        raise ConfigError(f"config.json leaves {key} to a default; add it")


def without_nulls(settings):
    return Config({key: value for key, value in settings.items() if value is not None})


class Llama:
    """Fills `keys` by name, less the architecture's prefix, and `tensors` with each one's shape, whose last
    size is the row length. `constants` has the values of the tensors that are not random."""

    tied = False  # unless the config says
    has_head_norms = False

    def __init__(self, architecture, config):
        self.architecture, self.config = architecture, config
        self.layers, self.width = config["num_hidden_layers"], config["hidden_size"]
        self.heads, self.vocabulary = config["num_attention_heads"], config["vocab_size"]
        self.kv_heads = config.get("num_key_value_heads", self.heads)
        self.head_size = config.get("head_dim", self.width // self.heads)
        self.experts = config.get("num_experts", config.get("num_local_experts", 0))
        self.tied = config.get("tie_word_embeddings", self.tied)
        rope = config.get("rope_scaling") or config.get("rope_parameters", {})
        self.rope = without_nulls(config | rope.get("full_attention", rope))
        if 0 < len(config.get("layer_types", [])) < self.layers:
            raise ConfigError("layer_types has fewer items than num_hidden_layers")
        self.keys, self.tensors, self.constants = {}, {}, {}
        self.add_model()
        for layer in range(self.layers):
            self.add_layer(layer, f"blk.{layer}")

    def add_constant(self, name, shape, values=1.0):
        self.tensors[name], self.constants[name] = shape, values

    def add_norm(self, name, size=None, values=1.0):
        self.add_constant(f"{name}.weight", (size or self.width,), values)

    def add_matrix(self, name, *shape):
        self.tensors[f"{name}.weight"] = shape

    def add_biases(self, block, *names):
        for name in names:
            self.tensors[f"{block}.{name}.bias"] = self.tensors[f"{block}.{name}.weight"][:-1]

    def add_model(self):
        config = self.config
        self.keys |= {
            "block_count": self.layers,
            "context_length": config["max_position_embeddings"],
            "embedding_length": self.width,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": float(config.get("rms_norm_eps", 1e-6)),
        }
        if "intermediate_size" in config:
            self.keys["feed_forward_length"] = config["intermediate_size"]
        if self.experts:
            self.keys["expert_count"] = self.experts
            self.keys["expert_used_count"] = config.get("top_k_experts") or config["num_experts_per_tok"]
            self.expert_width = config.get("moe_intermediate_size") or config["intermediate_size"]
            self.keys["expert_feed_forward_length"] = self.expert_width
        if "shared_expert_intermediate_size" in config:
            self.keys["expert_shared_feed_forward_length"] = config["shared_expert_intermediate_size"]
        for name in ["token_embd"] if self.tied else ["token_embd", "output"]:
            self.add_matrix(name, self.vocabulary, self.width)
        # With mixed signs, a tied output layer does not favour the token that came in.
        self.add_norm("output_norm", values=[1.0, -1.0])
        self.add_rotation()

    def add_rotation(self):
        rope, kind = self.rope, self.rope.get("rope_type", self.rope.get("type"))
        self.keys["rope.freq_base"] = float(rope.get("rope_theta", 1e4))
        if kind in ("linear", "yarn"):
            self.keys |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
        if kind in ("yarn", "longrope"):
            self.keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        if kind == "llama3":
            self.add_norm("rope_freqs", self.head_size // 2)
        if kind == "longrope":
            self.keys["rope.scaling.attn_factor"] = 1.0
            for name in ("rope_factors_long", "rope_factors_short"):
                self.add_norm(name, len(rope["long_factor"]))
        if sections := rope.get("mrope_section"):
            self.keys["rope.dimension_sections"] = [*sections, 0][:4]

    def add_layer(self, layer, block):
        self.add_attention(block, self.head_size, self.kv_heads)
        self.add_norm(f"{block}.ffn_norm")
        self.add_feed_forward(layer, block)

    def add_attention(self, block, head_size, kv_heads):
        self.add_norm(f"{block}.attn_norm")
        self.add_matrix(f"{block}.attn_output", self.width, self.heads * head_size)
        for name, heads in (("attn_q", self.heads), ("attn_k", kv_heads), ("attn_v", kv_heads)):
            self.add_matrix(f"{block}.{name}", heads * head_size, self.width)
        if self.config.get("attention_bias"):
            self.add_biases(block, "attn_q", "attn_k", "attn_v", "attn_output")
        if self.has_head_norms:
            self.add_norm(f"{block}.attn_q_norm", head_size)
            self.add_norm(f"{block}.attn_k_norm", head_size)

    def add_glu(self, block, suffix, hidden, *experts):
        self.add_matrix(f"{block}.ffn_gate{suffix}", *experts, hidden, self.width)
        self.add_matrix(f"{block}.ffn_up{suffix}", *experts, hidden, self.width)
        self.add_matrix(f"{block}.ffn_down{suffix}", *experts, self.width, hidden)

    def add_feed_forward(self, layer, block):
        config = self.config
        period = config.get("decoder_sparse_step", 1)
        is_dense = layer in config.get("mlp_only_layers", []) or (layer + 1) % period
        if is_dense or not self.experts:
            self.add_glu(block, "", config["intermediate_size"])
            if config.get("mlp_bias"):
                self.add_biases(block, "ffn_gate", "ffn_up", "ffn_down")
            return
        self.add_matrix(f"{block}.ffn_gate_inp", self.experts, self.width)
        self.add_glu(block, "_exps", self.expert_width, self.experts)
        if shared_width := config.get("shared_expert_intermediate_size"):
            self.add_matrix(f"{block}.ffn_gate_inp_shexp", self.width)
            self.add_glu(block, "_shexp", shared_width)

    def drop(self, block, *names):
        for name in names:
            del self.tensors[f"{block}.{name}.weight"]
            self.tensors.pop(f"{block}.{name}.bias", None)

    def fuse(self, block, whole, *parts):
        """The parts' rows, one after the other, become one tensor."""
        shapes = [self.tensors.pop(f"{block}.{part}.weight") for part in parts]
        self.add_matrix(f"{block}.{whole}", *shapes[0][:-2], sum(shape[-2] for shape in shapes), self.width)


class SmolLM3(Llama):
    tied = True


class Granite(Llama):
    def add_model(self):
        super().add_model()
        self.keys |= {
            "attention.scale": float(self.config["attention_multiplier"]),
            "embedding_scale": float(self.config["embedding_multiplier"]),
            "residual_scale": float(self.config["residual_multiplier"]),
            "logit_scale": float(self.config["logits_scaling"]),
        }


class Granite4(Granite):
    def __init__(self, architecture, config):
        kinds = set(config["layer_types"])
        if config.get("num_local_experts") or not kinds <= {"attention", "full_attention"}:
            raise ConfigError("of Granite 4, only dense models whose layers all attend are supported")
        config["intermediate_size"] = config["shared_intermediate_size"]
        super().__init__(architecture, config)


class Phi3(Llama):
    def add_model(self):
        super().add_model()
        self.keys["rope.dimension_count"] = int(self.head_size * self.rope.get("partial_rotary_factor", 1))
        self.keys["attention.sliding_window"] = self.config.get("sliding_window", 0)

    def add_layer(self, layer, block):
        super().add_layer(layer, block)
        self.fuse(block, "attn_qkv", "attn_q", "attn_k", "attn_v")
        self.fuse(block, "ffn_up", "ffn_gate", "ffn_up")


class Qwen2(Llama):
    def add_layer(self, layer, block):
        super().add_layer(layer, block)
        self.add_biases(block, "attn_q", "attn_k", "attn_v")


class Qwen3(Llama):
    has_head_norms = True


class Qwen35(Qwen3):
    def add_model(self):
        super().add_model()
        config = self.config
        self.value_heads = config["linear_num_value_heads"]
        self.keys |= {
            "ssm.conv_kernel": config["linear_conv_kernel_dim"],
            "ssm.state_size": config["linear_key_head_dim"],
            "ssm.group_count": config["linear_num_key_heads"],
            "ssm.time_step_rank": self.value_heads,
            "ssm.inner_size": self.value_heads * config["linear_value_head_dim"],
            "full_attention_interval": config.get("full_attention_interval", 4),
            "rope.dimension_count": int(self.head_size * self.rope.get("partial_rotary_factor", 0.25)),
        }
        self.keys.setdefault("rope.dimension_sections", [11, 11, 10, 0])

    def add_layer(self, layer, block):
        attends = (layer + 1) % self.keys["full_attention_interval"] == 0
        kinds = self.config.get("layer_types")
        if kinds and attends != (kinds[layer] == "full_attention"):
            raise ConfigError("layer_types must follow full_attention_interval, which is all that GGUF holds")
        if attends:
            self.add_attention(block, self.head_size, self.kv_heads)
            self.add_matrix(f"{block}.attn_q", 2 * self.heads * self.head_size, self.width)  # with the gates
        else:
            self.add_delta_net(block)
        self.add_norm(f"{block}.post_attention_norm")
        self.add_feed_forward(layer, block)

    def add_delta_net(self, block):
        values = self.keys["ssm.inner_size"]
        channels = 2 * self.keys["ssm.group_count"] * self.keys["ssm.state_size"] + values
        self.add_norm(f"{block}.attn_norm")
        self.add_matrix(f"{block}.attn_qkv", channels, self.width)
        self.add_matrix(f"{block}.attn_gate", values, self.width)
        self.add_matrix(f"{block}.ssm_alpha", self.value_heads, self.width)
        self.add_matrix(f"{block}.ssm_beta", self.value_heads, self.width)
        self.add_constant(f"{block}.ssm_conv1d.weight", (channels, self.keys["ssm.conv_kernel"]), 0.5)
        self.add_constant(f"{block}.ssm_a", (self.value_heads,), [-1.0, -0.1, -0.01])  # short to long memory
        self.add_constant(f"{block}.ssm_dt.bias", (self.value_heads,), 0.0)
        self.add_norm(f"{block}.ssm_norm", values // self.value_heads)
        self.add_matrix(f"{block}.ssm_out", self.width, values)


class GptOss(Llama):
    def add_model(self):
        super().add_model()
        self.keys["attention.sliding_window"] = self.config["sliding_window"]

    def add_layer(self, layer, block):
        self.add_attention(block, self.head_size, self.kv_heads)
        self.add_matrix(f"{block}.attn_sinks", self.heads)
        self.add_norm(f"{block}.post_attention_norm")
        self.add_feed_forward(layer, block)
        self.add_biases(block, "attn_q", "attn_k", "attn_v", "attn_output")
        self.add_biases(block, "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")


class Gemma(Llama):
    tied = True


class Gemma2(Gemma):
    def add_model(self):
        super().add_model()
        self.keys["attention.sliding_window"] = self.config["sliding_window"]
        for cap in ("attn_logit_softcapping", "final_logit_softcapping"):
            if cap in self.config:
                self.keys[cap] = float(self.config[cap])

    def add_layer(self, layer, block):
        super().add_layer(layer, block)
        self.add_norm(f"{block}.post_attention_norm")
        self.add_norm(f"{block}.post_ffw_norm")


class Gemma3(Gemma2):
    has_head_norms = True


class Gemma4(Gemma3):
    def add_model(self):
        super().add_model()
        config = self.config
        usual = ["full_attention" if (i + 1) % 6 == 0 else "sliding_attention" for i in range(self.layers)]
        kinds = config.get("layer_types", usual)[: self.layers]
        self.sliding = [kind == "sliding_attention" for kind in kinds]
        self.sliding[-1] = False  # as transformers forces it
        listed = next(iter(config.get("per_layer_config", {}).values()), {})  # the newer spelling
        self.global_head_size = listed.get("head_dim", config.get("global_head_dim", 512))
        global_kv_heads = listed.get("num_key_value_heads", config.get("num_global_key_value_heads"))
        self.own_kv_layers = self.layers - config.get("num_kv_shared_layers", 0)
        self.embedding_width = config.get("hidden_size_per_layer_input", 0)
        later_width = config["intermediate_size"] * (2 if config.get("use_double_wide_mlp") else 1)
        self.keys |= {
            "attention.sliding_window_pattern": self.sliding,
            "attention.shared_kv_layers": self.layers - self.own_kv_layers,
            "attention.head_count_kv": [
                self.kv_heads if slides else global_kv_heads or self.kv_heads for slides in self.sliding
            ],
            "feed_forward_length": [
                config["intermediate_size"] if layer < self.own_kv_layers else later_width
                for layer in range(self.layers)
            ],
            "embedding_length_per_layer_input": self.embedding_width,
            "rope.freq_base_swa": 1e4,
        }
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            self.keys |= {key: self.global_head_size, f"{key}_swa": self.head_size}
        self.add_norm("rope_freqs", self.global_head_size // 2)
        if self.embedding_width:
            self.add_matrix("per_layer_token_embd", self.vocabulary, self.layers * self.embedding_width)
            self.add_matrix("per_layer_model_proj", self.layers * self.embedding_width, self.width)
            self.add_norm("per_layer_proj_norm", self.embedding_width)

    def add_layer(self, layer, block):
        head_size = self.head_size if self.sliding[layer] else self.global_head_size
        self.add_attention(block, head_size, self.keys["attention.head_count_kv"][layer])
        self.add_norm(f"{block}.attn_k_norm", head_size, head_size**-0.5)  # scores have no other scale
        if layer >= self.own_kv_layers:
            self.drop(block, "attn_k", "attn_v", "attn_k_norm")
        elif self.config.get("attention_k_eq_v") and not self.sliding[layer]:
            self.drop(block, "attn_v")
        for name in ("post_attention_norm", "ffn_norm", "post_ffw_norm"):
            self.add_norm(f"{block}.{name}")
        self.add_norm(f"{block}.layer_output_scale", 1)
        self.add_glu(block, "", self.keys["feed_forward_length"][layer])
        if self.config.get("enable_moe_block"):
            self.add_routed_branch(layer, block)
        if self.embedding_width:
            self.add_matrix(f"{block}.inp_gate", self.embedding_width, self.width)
            self.add_matrix(f"{block}.proj", self.width, self.embedding_width)
            self.add_norm(f"{block}.post_norm")

    def add_routed_branch(self, layer, block):
        self.add_feed_forward(layer, block)
        self.fuse(block, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")
        self.add_constant(f"{block}.ffn_gate_inp.scale", (self.width,), math.sqrt(self.width))
        self.add_constant(f"{block}.ffn_down_exps.scale", (self.experts,))
        for name in ("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"):
            self.add_norm(f"{block}.{name}")


# By the text model's model_type, less any "_text".
FAMILIES = {
    "llama": ("llama", Llama),
    "mistral": ("llama", Llama),
    "mixtral": ("llama", Llama),
    "ministral": ("llama", Llama),
    "ministral3": ("mistral3", Llama),
    "smollm3": ("smollm3", SmolLM3),
    "granite": ("granite", Granite),
    "granitemoe": ("granitemoe", Granite),
    "granitemoehybrid": ("granite", Granite4),
    "phi3": ("phi3", Phi3),
    "qwen2": ("qwen2", Qwen2),
    "qwen2_moe": ("qwen2moe", Qwen2),
    "qwen2_vl": ("qwen2vl", Qwen2),
    "qwen2_5_vl": ("qwen2vl", Qwen2),
    "qwen3": ("qwen3", Qwen3),
    "qwen3_moe": ("qwen3moe", Qwen3),
    "qwen3_vl": ("qwen3vl", Qwen3),
    "qwen3_vl_moe": ("qwen3vlmoe", Qwen3),
    "qwen3_5": ("qwen35", Qwen35),
    "qwen3_5_moe": ("qwen35moe", Qwen35),
    "gpt_oss": ("gpt-oss", GptOss),
    "gemma": ("gemma", Gemma),
    "gemma2": ("gemma2", Gemma2),
    "gemma3": ("gemma3", Gemma3),
    "gemma4": ("gemma4", Gemma4),
    "gemma4_unified": ("gemma4", Gemma4),
}


def layout_of(whole):
    """Of a model that sees or hears, the text part."""
    config = without_nulls(whole | whole.get("text_config", {}))
    model_type = config["model_type"].removesuffix("_text")
    if model_type not in FAMILIES:
        raise ConfigError(f'model_type "{model_type}" is not supported, only {", ".join(FAMILIES)}')
    architecture, family = FAMILIES[model_type]
    return family(architecture, config)

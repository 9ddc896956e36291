"""Small language models made on the spot, made-up conversations, and plain loops to compare with."""

import json
import os

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from worlds import sentences

CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
SIZE = 400
TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def on_the_hub(name):
    """Only the hub's own failure to deliver is a reason to skip, and in CI not even that."""
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"the hub did not deliver {name}: {error}")
    return name


def tokenizer(template=TURNS, size=SIZE):
    """Like Qwen's: it has no beginning token, and its end token closes a turn."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=CONTROLS, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(sentences(np.random.default_rng(0), 300), trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=template)


def llama(**more):
    torch.manual_seed(0)
    sizes = {"vocab_size": SIZE, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 1024}
    config = transformers.LlamaConfig(**sizes | more, initializer_range=0.2, bos_token_id=0, eos_token_id=2)
    return transformers.LlamaForCausalLM(config).eval()


def as_gguf(folder, path, adds_beginning=False, pre_tokenizer="gpt-2"):
    import gguf

    network, words = (
        kind.from_pretrained(folder) for kind in (transformers.LlamaForCausalLM, transformers.AutoTokenizer)
    )
    config, out, core = network.config, gguf.GGUFWriter(path, "llama"), json.loads(words.backend_tokenizer.to_str())
    out.add_context_length(config.max_position_embeddings), out.add_embedding_length(config.hidden_size)
    out.add_block_count(config.num_hidden_layers), out.add_feed_forward_length(config.intermediate_size)
    out.add_head_count(config.num_attention_heads), out.add_layer_norm_rms_eps(config.rms_norm_eps)
    out.add_file_type(gguf.LlamaFileType.ALL_F32), out.add_tokenizer_model("gpt2"), out.add_tokenizer_pre(pre_tokenizer)
    tokens = words.convert_ids_to_tokens(range(len(words)))
    out.add_token_list(tokens), out.add_token_merges([" ".join(pair) for pair in core["model"]["merges"]])
    out.add_token_types([gguf.TokenType.CONTROL if token in CONTROLS else gguf.TokenType.NORMAL for token in tokens])
    out.add_eos_token_id(words.eos_token_id), out.add_chat_template(words.chat_template)
    if adds_beginning:
        out.add_bos_token_id(0), out.add_add_bos_token(True)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in network.state_dict().items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, where transformers rotates halves
            tensor = tensor.view(config.num_attention_heads, 2, -1, config.hidden_size).transpose(1, 2).flatten(0, 2)
        out.add_tensor(names.get_name(name, try_suffixes=(".weight",)), tensor.numpy())
    out.write_header_to_file(), out.write_kv_data_to_file(), out.write_tensors_to_file(), out.close()
    return path


def chat(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]


def conversations(rng, count):
    return [{"messages": chat(*sentences(rng, 2 * int(rng.integers(1, 4))))} for _ in range(count)]


@torch.no_grad()
def plainly(network, ids, first, last=None):
    """The log-probabilities of `ids[first:last]`, from one pass."""
    tokens = torch.tensor([ids])
    logits = network(input_ids=tokens, attention_mask=torch.ones_like(tokens)).logits[0, -len(ids) : -1]
    return logits.double().log_softmax(-1).gather(1, tokens[0, 1:, None])[first - 1 : last and last - 1, 0].tolist()


def replies_plainly(network, words, rows):
    """Each reply in a pass of its own, from the end of the prompt's tokens through the next end token."""
    found = []
    for messages in (row["messages"] for row in rows):
        for at in range(1, len(messages), 2):
            first = len(words.apply_chat_template(messages[:at], add_generation_prompt=True)["input_ids"])
            ids = words.apply_chat_template(messages[: at + 1])["input_ids"]
            found += plainly(network, ids, first, ids.index(words.eos_token_id, first) + 1)
    return found


def completions_plainly(network, words, rows, start):
    found = []
    for row in rows:
        coded = words(row["prompt"] + row["completion"], add_special_tokens=False, return_offsets_mapping=True)
        first = next(at for at, (_, end) in enumerate(coded["offset_mapping"]) if end > len(row["prompt"]))
        found += plainly(network, [start, *coded["input_ids"]], first + 1)
    return found


def joined_plainly(network, words, texts, window, stride):
    ids, found, done = words("\n\n".join(texts), add_special_tokens=False, verbose=False)["input_ids"], [], 0
    for begin in range(0, len(ids), stride):
        found += plainly(network, ids[begin : begin + window], max(done - begin, 1))
        if (done := begin + window) >= len(ids):
            break
    return found

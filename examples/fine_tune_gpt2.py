"""Fine-tune distilgpt2 on a text file, with its weights divided among the GPUs.

pip install 'keras==3.15.*' keras-hub 'tokenizers<1' huggingface_hub safetensors
python examples/fine_tune_gpt2.py --text=book.txt                # trains all weights
python examples/fine_tune_gpt2.py --text=book.txt --lora_rank=4  # trains 0.2% of them
python examples/fine_tune_gpt2.py --devices=cpu --virtual_devices=2 --steps=5    # with no GPU
"""

import codecs
import contextlib
import io
import pathlib

import keras
import keras_hub
import numpy as np
from absl import app, flags

import tfmulti

FLAGS = flags.FLAGS


def read_text() -> str:
    """The file, or else the Zen of Python."""
    if FLAGS.text:
        return pathlib.Path(FLAGS.text).read_text(encoding="utf-8-sig", errors="replace")
    with contextlib.redirect_stdout(io.StringIO()):
        import this
    return codecs.decode(this.s, "rot13")


def examples(tokens: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Stretches of the text from random places, and the same stretches one token later."""
    if len(tokens) <= FLAGS.length:
        raise app.UsageError(f"The text has {len(tokens)} tokens. Pass a smaller --length.")
    count = FLAGS.steps * FLAGS.batch_size
    starts = np.random.default_rng(0).integers(len(tokens) - FLAGS.length, size=(count, 1))
    stretches = tokens[starts + np.arange(FLAGS.length + 1)]
    given = stretches[:, :-1]
    return {"token_ids": given, "padding_mask": np.ones_like(given)}, stretches[:, 1:]


def main(_: list[str]) -> None:
    text = read_text()
    keras.utils.set_random_seed(0)
    with tfmulti.scope():
        model = keras_hub.models.GPT2CausalLM.from_preset(FLAGS.preset, preprocessor=None)
        if FLAGS.lora_rank:
            model.backbone.enable_lora(FLAGS.lora_rank)
        rate = 2e-3 if FLAGS.lora_rank else 5e-5
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.AdamW(rate, global_clipnorm=1.0), loss)

    tokenizer = keras_hub.models.GPT2Tokenizer.from_preset(FLAGS.preset)
    x, y = examples(np.array(tokenizer(text)))
    batches = {"batch_size": FLAGS.batch_size, "verbose": 0}
    print(f"Loss before: {model.evaluate(x, y, return_dict=True, **batches)['loss']:.4f}")
    model.fit(x, y, shuffle=False, **batches)
    print(f"Loss after: {model.evaluate(x, y, return_dict=True, **batches)['loss']:.4f}")
    if FLAGS.output:
        model.save(FLAGS.output)


if __name__ == "__main__":
    tfmulti.define_flags()
    FLAGS.set_default("shard", "weights")
    flags.DEFINE_string("preset", "hf://distilbert/distilgpt2", "A GPT-2 on a hub, or its folder.")
    flags.DEFINE_string("text", None, "A UTF-8 file to learn from.")
    flags.DEFINE_integer("lora_rank", 0, "Train with LoRA at this rank.", lower_bound=0)
    flags.DEFINE_integer("length", 32, "Tokens in an example.", lower_bound=1, upper_bound=1024)
    flags.DEFINE_integer("batch_size", 8, "Examples in a batch.", lower_bound=1)
    flags.DEFINE_integer("steps", 20, "Batches to train on.", lower_bound=1)
    flags.DEFINE_string("output", None, "A .keras file to save the model to.")
    app.run(main)

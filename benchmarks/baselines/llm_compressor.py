"""Writes a checkpoint by llm-compressor's GPTQ, with its defaults. Run it with a Python that has llmcompressor."""

import argparse

import datasets
import llmcompressor
import numpy as np
import torch
import transformers
from llmcompressor.modifiers.gptq import GPTQModifier


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "model", "format", "rows", "destination":
        parser.add_argument(name)
    options = parser.parse_args()
    rows = np.load(options.rows)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    llmcompressor.oneshot(
        model=model,
        dataset=datasets.Dataset.from_dict({"input_ids": rows, "attention_mask": np.ones_like(rows)}),
        recipe=GPTQModifier(targets="Linear", scheme=f"{options.format.upper()}A16", ignore=["lm_head"]),
        max_seq_length=rows.shape[1],
        num_calibration_samples=len(rows),
    )
    model.save_pretrained(options.destination, save_compressed=True)


if __name__ == "__main__":
    main()

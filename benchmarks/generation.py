"""Greedy tokens of shipped bundles beside those of transformers' `generate`.

    make convert ARGS="--config configs/serving.yaml"
    python -m benchmarks.generation artifacts SPEECH.wav

SPEECH.wav is a spoken sentence, mono at 16 kHz.
"""

import argparse
import itertools
import json
import sys
from pathlib import Path

import soundfile
import torch
import transformers

import compiler

TOKENS = 32
PROMPT = "The old lighthouse stood at the edge of the cliff, and every night"
CASES = {
    "distilbert/distilgpt2": (transformers.AutoModelForCausalLM, PROMPT),
    "HuggingFaceTB/SmolLM2-135M": (transformers.AutoModelForCausalLM, PROMPT),
    "google-t5/t5-small": (transformers.AutoModelForSeq2SeqLM, f"translate English to German: {PROMPT} it shone."),
    "openai/whisper-tiny": (transformers.AutoModelForSpeechSeq2Seq, None),
}


def expected_tokens(model_id: str, speech: Path) -> tuple[list[int], int]:
    """What transformers generates, and the end token."""
    loader, prompt = CASES[model_id]
    model = loader.from_pretrained(model_id, dtype=torch.float32)
    if prompt is None:
        wave, rate = soundfile.read(speech)
        inputs = transformers.AutoFeatureExtractor.from_pretrained(model_id)(
            wave, sampling_rate=rate, return_tensors="pt"
        )
        given = 0
    else:
        inputs = transformers.AutoTokenizer.from_pretrained(model_id)(prompt, return_tensors="pt")
        given = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    tokens = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False, num_beams=1)
    return tokens[0, given:].tolist(), model.generation_config.eos_token_id


def before(end: int, tokens: list[int]) -> list[int]:
    return list(itertools.takewhile(lambda token: token != end, tokens))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("artifacts", type=Path)
    parser.add_argument("speech", type=Path)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    entries = json.loads((arguments.artifacts / "index.json").read_text())["bundles"]
    agreed = []
    print("| Model | Target | Tokens | The same |\n|---|---|---|---|")
    for model_id, (_, prompt) in CASES.items():
        expected, end = expected_tokens(model_id, arguments.speech)
        for entry in (entry for entry in entries if entry["name"] == model_id.replace("/", "--")):
            bundle = compiler.load_bundle(arguments.artifacts / entry["path"])
            found = before(
                end,
                bundle.generate(
                    prompt or arguments.speech, max_new_tokens=TOKENS, return_ids=True, do_sample=False, num_beams=1
                ),
            )
            agreed.append(found == before(end, expected))
            print(f"| {model_id} | {entry['target']} | {len(found)} | {'yes' if agreed[-1] else 'no'} |", flush=True)
    return not (agreed and all(agreed))


if __name__ == "__main__":
    sys.exit(main())

"""Generates with 8-bit weights. A question gets the same answer alone as in a batch.

Needs `pip install transformers`. Downloads HuggingFaceTB/SmolLM2-135M-Instruct (270 MB, Apache-2.0).
"""

from transformers import AutoModelForCausalLM, AutoTokenizer

import tilemul.torch

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Explain in one sentence why the sky is blue."]

tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
model = tilemul.torch.convert(AutoModelForCausalLM.from_pretrained(NAME).eval(), weights="int8")


def answers(questions: list[str]) -> list[str]:
    chats = [[{"role": "user", "content": question}] for question in questions]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    tokens = model.generate(**inputs, max_new_tokens=40, do_sample=False)
    return tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


for question, answer in zip(QUESTIONS, answers(QUESTIONS), strict=True):
    assert answers([question]) == [answer]
    print(f"{question}\n  {answer}")

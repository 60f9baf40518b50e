"""Run by the tests, in a process that cannot import m3p: what the two libraries make of some exported folders."""

import json
import sys
from pathlib import Path

sys.modules["m3p"] = None

import torch  # noqa: E402
import transformers  # noqa: E402
from sentence_transformers import SentenceTransformer  # noqa: E402

texts, found = json.loads(Path(sys.argv[1]).read_text()), {}
torch.set_grad_enabled(False)
for folder in map(Path, sys.argv[3:]):
    config = transformers.AutoConfig.from_pretrained(folder / "transformers")
    is_siglip = config.model_type == "siglip_text_model"
    kind = transformers.SiglipTextModel if is_siglip else transformers.AutoModel
    model, report = kind.from_pretrained(folder / "transformers", output_loading_info=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "transformers")
    inputs = tokenizer(texts, padding="max_length" if is_siglip else True, truncation=True, return_tensors="pt")
    its = {"type": config.model_type, "random": list(report["missing_keys"])}
    its["states"] = model(**inputs).last_hidden_state
    if "ForMaskedLM" in config.architectures[0]:
        model, report = transformers.AutoModelForMaskedLM.from_pretrained(
            folder / "transformers", output_loading_info=True
        )
        its["random"] += report["missing_keys"]
        # A copy, as a view would store the logits of the whole batch, which are gigabytes.
        its["logits"] = model(**inputs).logits[0, : inputs.attention_mask[0].sum()].clone()
        classifier = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "transformers")
        its["pair"] = classifier(**tokenizer(*texts[:2], return_tensors="pt")).logits
    if (folder / "sentence-transformers").exists():
        embedder = SentenceTransformer(str(folder / "sentence-transformers"), device="cpu")
        its["embeddings"] = embedder.encode(texts, convert_to_tensor=True)
    found[folder.name] = its
torch.save(found, sys.argv[2])

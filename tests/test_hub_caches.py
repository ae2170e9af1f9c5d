"""Model folders as Hugging Face's cache has them, whose files are links."""

import shutil

import pytest
import whaam
from sequence_data import MODELS, write_clips


def test_a_lost_link_beside_a_vocabulary_of_characters_is_named(tmp_path):
    model = shutil.copytree(MODELS / "wav2vec2", tmp_path / "model")
    (model / "tokenizer_config.json").unlink(missing_ok=True)
    (model / "tokenizer_config.json").symlink_to("../blobs/lost")
    with pytest.raises(whaam.Error, match=r"tokenizer_config\.json: cannot read it"):
        whaam.evaluate(model, write_clips(tmp_path))

//! What Transformers' tokenizer classes assume where a folder's files say nothing.
//!
//! BART's folder, for one, names no special token: they are defaults of its class.

use serde_json::Value;

use super::recipe::Side;

/// Tokenizer classes with the same defaults.
pub(super) struct Family {
    /// Their names, without `Tokenizer` or `TokenizerFast`.
    classes: &'static [&'static str],
    /// The values of `model_type` in `config.json` that choose them if no class is named.
    model_types: &'static [&'static str],
    pub padding_side: Side,
    /// Those of [`TOKEN_NAMES`] that it has, in that order.
    tokens: &'static [&'static str],
}

const TOKEN_NAMES: [&str; 4] = ["unk_token", "eos_token", "bos_token", "pad_token"];
/// The classes that take `tokenizer.json` as it is, and have no defaults.
const PLAIN_CLASSES: [&str; 2] = ["PreTrained", "TokenizersBackend"];
const END_OF_TEXT: &str = "<|endoftext|>";

/// A class that is not listed below. It follows the options in `tokenizer_config.json`.
const OTHER: Family =
    Family { classes: &[], model_types: &[], padding_side: Side::Right, tokens: &[] };

const LLAMA: &str = "Llama";
const FAMILIES: [Family; 10] = [
    Family {
        model_types: &[
            "bert",
            "convbert",
            "deberta",
            "distilbert",
            "electra",
            "ernie",
            "megatron-bert",
            "mobilebert",
            "mpnet",
            "nomic_bert",
            "squeezebert",
        ],
        ..OTHER
    },
    Family {
        classes: &["Roberta", "XLMRoberta", "Bart", "Longformer", "Camembert"],
        model_types: &["roberta", "xlm-roberta", "bart", "longformer", "camembert"],
        tokens: &["<unk>", "</s>", "<s>", "<pad>"],
        ..OTHER
    },
    Family {
        classes: &["GPT2", "CodeGen"],
        model_types: &["gpt2", "gpt_neo", "gptj", "codegen", "phi", "starcoder2"],
        tokens: &[END_OF_TEXT, END_OF_TEXT, END_OF_TEXT],
        ..OTHER
    },
    Family {
        classes: &["GPTNeoX"],
        model_types: &["gpt_neox", "mamba", "mpt", "olmo"],
        tokens: &[END_OF_TEXT, END_OF_TEXT, END_OF_TEXT, "<|padding|>"],
        ..OTHER
    },
    Family {
        classes: &["Qwen2", "Qwen3_5"],
        model_types: &["qwen2", "qwen2_moe", "qwen3", "qwen3_moe"],
        tokens: &[END_OF_TEXT, END_OF_TEXT],
        ..OTHER
    },
    Family { classes: &["T5"], model_types: &["t5", "mt5"], tokens: &["<unk>", "</s>"], ..OTHER },
    Family {
        classes: &[LLAMA, "CodeLlama"],
        model_types: &[],
        padding_side: Side::Left,
        tokens: &["<unk>", "</s>", "<s>"],
    },
    Family {
        classes: &["Gemma", "Siglip2"],
        model_types: &["gemma", "gemma2", "gemma3", "gemma3_text"],
        padding_side: Side::Left,
        tokens: &["<unk>", "<eos>", "<bos>", "<pad>"],
    },
    Family {
        classes: &["Cohere"],
        model_types: &["cohere", "cohere2"],
        padding_side: Side::Left,
        tokens: &["<UNK>", "<|END_OF_TURN_TOKEN|>", "<BOS_TOKEN>", "<PAD>"],
    },
    Family {
        classes: &["XLNet"],
        model_types: &["xlnet"],
        padding_side: Side::Left,
        tokens: &["<unk>", "</s>", "<s>", "<pad>"],
    },
];

impl Family {
    /// The family of the class that `AutoTokenizer` picks, unless that is a plain one.
    pub fn find(
        tokenizer: &Value,
        tokenizer_config: &Value,
        model_config: &Value,
    ) -> Option<&'static Self> {
        let families: &'static [Self] = &FAMILIES;
        let model_type = model_config["model_type"].as_str();
        let named = [tokenizer_config, model_config].map(|file| file["tokenizer_class"].as_str());
        let Some(class) = named[0].or(named[1]) else {
            let model_type = model_type?;
            return families.iter().find(|family| family.model_types.contains(&model_type));
        };

        let class = class.trim_end_matches("Fast").trim_end_matches("Tokenizer");
        // Many models name Llama's class without having its tokenizer, and Transformers knows that.
        let is_misnamed = class == LLAMA
            && (model_type.is_some_and(|name| name != "llama")
                || tokenizer["pre_tokenizer"].to_string().contains("ByteLevel"));
        if is_misnamed || PLAIN_CLASSES.contains(&class) {
            return None;
        }
        Some(families.iter().find(|family| family.classes.contains(&class)).unwrap_or(&OTHER))
    }

    pub fn is_llama(&self) -> bool {
        self.classes.contains(&LLAMA)
    }

    /// Each default token, after its name.
    pub fn tokens(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        TOKEN_NAMES.into_iter().zip(self.tokens.iter().copied())
    }
}

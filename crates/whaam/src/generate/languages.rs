//! The languages of a multilingual Whisper, each of which has a token.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The names that Transformers takes in place of codes.
const NAMES: &str = "\
    afrikaans=af albanian=sq amharic=am arabic=ar armenian=hy assamese=as azerbaijani=az \
    bashkir=ba basque=eu belarusian=be bengali=bn bosnian=bs breton=br bulgarian=bg burmese=my \
    cantonese=yue castilian=es catalan=ca chinese=zh croatian=hr czech=cs danish=da dutch=nl \
    english=en estonian=et faroese=fo finnish=fi flemish=nl french=fr galician=gl georgian=ka \
    german=de greek=el gujarati=gu haitian=ht haitian_creole=ht hausa=ha hawaiian=haw hebrew=he \
    hindi=hi hungarian=hu icelandic=is indonesian=id italian=it japanese=ja javanese=jw \
    kannada=kn kazakh=kk khmer=km korean=ko lao=lo latin=la latvian=lv letzeburgesch=lb \
    lingala=ln lithuanian=lt luxembourgish=lb macedonian=mk malagasy=mg malay=ms malayalam=ml \
    maltese=mt mandarin=zh maori=mi marathi=mr moldavian=ro moldovan=ro mongolian=mn myanmar=my \
    nepali=ne norwegian=no nynorsk=nn occitan=oc panjabi=pa pashto=ps persian=fa polish=pl \
    portuguese=pt punjabi=pa pushto=ps romanian=ro russian=ru sanskrit=sa serbian=sr shona=sn \
    sindhi=sd sinhala=si sinhalese=si slovak=sk slovenian=sl somali=so spanish=es sundanese=su \
    swahili=sw swedish=sv tagalog=tl tajik=tg tamil=ta tatar=tt telugu=te thai=th tibetan=bo \
    turkish=tr turkmen=tk ukrainian=uk urdu=ur uzbek=uz valencian=ca vietnamese=vi welsh=cy \
    yiddish=yi yoruba=yo";

/// Each language's token, by its code, such as `en`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Languages(BTreeMap<String, u32>);

impl Languages {
    /// Reads `lang_to_id` of a `generation_config.json`.
    pub(super) fn read(lang_to_id: &Value) -> Self {
        let mut tokens = BTreeMap::new();
        for (spelling, id) in lang_to_id.as_object().into_iter().flatten() {
            if let Some(id) = id.as_u64().and_then(|id| u32::try_from(id).ok()) {
                tokens.insert(spelling.trim_matches(['<', '|', '>']).into(), id);
            }
        }
        Self(tokens)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The token of a language that is given as `de`, `de-AT`, `German` or `<|de|>`.
    pub fn token(&self, language: &str) -> Result<u32, String> {
        let name = language.trim().trim_matches(['<', '|', '>']).to_lowercase().replace(' ', "_");
        let mut names = NAMES.split(' ').filter_map(|entry| entry.split_once('='));
        let code = match names.find(|(known, _)| *known == name) {
            Some((_, code)) => code,
            None => name.split(['-', '_']).next().unwrap_or_default(),
        };
        self.0.get(code).copied().ok_or_else(|| {
            format!("the model knows no language '{language}'; expected a code such as en or de")
        })
    }

    /// The code of the language that has `token`.
    #[cfg(feature = "audio")]
    pub fn code(&self, token: u32) -> &str {
        self.0.iter().find(|(_, id)| **id == token).map_or("", |(code, _)| code)
    }

    /// The token with the largest of these `logits`, which are those after the start token.
    pub(super) fn likeliest(&self, logits: &[f32]) -> Option<u32> {
        let logit = |token: &u32| logits.get(*token as usize).copied().unwrap_or(f32::NEG_INFINITY);
        self.0.values().copied().max_by(|left, right| logit(left).total_cmp(&logit(right)))
    }
}

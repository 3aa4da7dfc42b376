//! The steps of `tokenizer.json` around its vocabulary: normalizing, cutting, framing and decoding.
//!
//! Steps that are written alike do the same. Those that are not are tried on sample texts, which can
//! show a difference but cannot rule one out.

use serde_json::{Value, json};
use tokenizers::Tokenizer;

use super::config::{TokenizerConfig, is_saved_anew};
use super::vocabulary::FAST;
use super::{Outcome, Sides, have_same_files, of_each};
use crate::checkpoint::Checkpoint;
use crate::compare::SAMPLE;
use crate::error::{Error, Result};
use crate::settings::shown;

/// Texts on which the usual normalizers and patterns part.
const UNUSUAL: [&str; 5] = [
    "I'LL say she's NOT McDonald's camelCaseName, e.g. snake_case... (really?!) https://example.org/a-b",
    "1 12 123 1234 1234567 3.14159 1,000,000 2024-01-31 v2x",
    "cafe\u{301} café Straße ﬁn ｆｕｌｌ (½²) “quoted” — İ",
    "今天天气很好。こんにちは 안녕하세요 Привет مرحبا नमस्ते",
    "🙂 👩‍🔬 ∑ € \u{10348}",
];
/// Texts on which they part only over white space.
const SPACED: [&str; 5] = [" a", "a  b   ", "a  12\n\n 3 ½", "\ta\r\n\r\nb", "if a:\n        b"];
/// Keys that only move the offsets of tokens in the text.
const OFFSETS_ONLY: [&str; 2] = ["trim_offsets", "str_rep"];

pub fn compare(sides: Sides, configs: &[TokenizerConfig; 2], outcome: &mut Outcome) -> Result<()> {
    match sides.map(|side| side.side_files.contains_key(FAST)) {
        [true, true] if outcome.differences.is_empty() && !have_same_files(sides, |path| path == FAST)? => {}
        // Without that file, the class in the config supplies the rules.
        [true, false] | [false, true]
            if configs[0].class().is_none() || configs[0].class() != configs[1].class() =>
        {
            outcome
                .doubts
                .push(format!("only one side has {FAST}, so the rules that cut a text were not compared"));
            return Ok(());
        }
        _ => return Ok(()),
    }
    let is_rebuilt = is_saved_anew(configs) && configs.iter().any(|config| config.class().is_some());
    let tried = of_each(sides, Rules::read).and_then(|rules| try_out(&rules, is_rebuilt, outcome));
    if let Err(error) = tried {
        outcome.doubts.push(format!("the rules that cut a text could not be run: {error}"));
    }
    Ok(())
}

/// `is_rebuilt` if one side has the rules of its tokenizer class in place of those that it was loaded with.
fn try_out([ours, theirs]: &[Rules; 2], is_rebuilt: bool, outcome: &mut Outcome) -> Result<()> {
    let [our_frame, their_frame] = [ours.frame()?, theirs.frame()?];
    if our_frame != their_frame {
        outcome
            .differences
            .push(format!("A puts the ids {our_frame:?} around a text, and B {their_frame:?}"));
    }
    let steps = ours.steps.iter().zip(&theirs.steps);
    let unlike: Vec<&str> =
        steps.filter(|(ours, theirs)| ours != theirs).map(|((name, _), _)| *name).collect();
    if unlike.is_empty() {
        return Ok(());
    }
    let cause = format!("{FAST} differs in its {}", unlike.join(" and "));
    let first_misread = |texts: &mut dyn Iterator<Item = &str>| -> Result<Option<String>> {
        for text in texts {
            if ours.round_trip(text)? != theirs.round_trip(text)? {
                return Ok(Some(format!("{cause}, which shows on {}", shown(&text.into()))));
            }
        }
        Ok(None)
    };
    let in_words = first_misread(&mut SAMPLE.lines().map(str::trim).chain(UNUSUAL))?;
    match (in_words, first_misread(&mut SPACED.into_iter())?) {
        (Some(line), _) => outcome.differences.push(line),
        (None, Some(line)) if is_rebuilt => outcome.notes.push(format!(
            "{line}: transformers 5 saved one side with the rules of its tokenizer class, which it uses for both"
        )),
        (None, Some(line)) => outcome.differences.push(line),
        (None, None) if is_rebuilt => outcome.notes.push(format!("{cause}, with no effect on the sample texts")),
        (None, None) => outcome.doubts.push(format!("{cause}, though the sample texts get the same ids")),
    }
    Ok(())
}

struct Rules {
    tokenizer: Tokenizer,
    /// Each step by its name, with its defaults written out.
    steps: [(&'static str, Value); 4],
}

impl Rules {
    fn read(side: &Checkpoint) -> Result<Self> {
        let bytes = super::bytes(side, FAST)?.unwrap_or_default();
        let mut tokenizer = Tokenizer::from_bytes(bytes).map_err(Error::new)?;
        tokenizer.with_padding(None).with_truncation(None).map_err(Error::new)?;
        let mut model = serde_json::to_value(tokenizer.get_model())?;
        if let Some(model) = model.as_object_mut() {
            model.retain(|key, _| key != "vocab" && key != "merges");
        }
        let mut decoder = json!(tokenizer.get_decoder());
        // Its options belong to the pre-tokenizer of the same name, and decoding reads none.
        if decoder["type"] == "ByteLevel" {
            decoder = json!("ByteLevel");
        }
        let steps = [
            ("normalizer", json!(tokenizer.get_normalizer())),
            ("pre_tokenizer", json!(tokenizer.get_pre_tokenizer())),
            ("model", model),
            ("decoder", decoder),
        ];
        Ok(Self { steps: steps.map(|(name, step)| (name, simplified(step))), tokenizer })
    }

    /// The ids that go before a text, and those after it.
    fn frame(&self) -> Result<[Vec<u32>; 2]> {
        let token = tokenizers::Token::new(u32::MAX, String::new(), (0, 0));
        let text = tokenizers::Encoding::from_tokens(vec![token], 0);
        let framed = self.tokenizer.post_process(text, None, true).map_err(Error::new)?;
        let mut parts = framed.get_ids().splitn(2, |id| *id == u32::MAX);
        Ok([(); 2].map(|()| parts.next().unwrap_or_default().to_vec()))
    }

    /// A text's ids, and the text that they decode to.
    fn round_trip(&self, text: &str) -> Result<(Vec<u32>, String)> {
        let ids = self.tokenizer.encode_fast(text, false).map_err(Error::new)?.get_ids().to_vec();
        let decoded = self.tokenizer.decode(&ids, false).map_err(Error::new)?;
        Ok((ids, decoded))
    }
}

/// A step without what has no effect: unset options, and a sequence around one step or none.
fn simplified(step: Value) -> Value {
    match step {
        Value::Array(steps) => steps.into_iter().map(simplified).collect(),
        Value::Object(fields) => {
            let matters = |(key, value): &(String, Value)| {
                !value.is_null() && value != "" && !OFFSETS_ONLY.contains(&key.as_str())
            };
            let step: Value =
                fields.into_iter().filter(matters).map(|(key, value)| (key, simplified(value))).collect();
            let inner =
                ["normalizers", "pretokenizers", "decoders"].iter().find_map(|key| step[key].as_array());
            match inner.map(Vec::as_slice) {
                Some([]) => Value::Null,
                Some([only]) => only.clone(),
                _ => step,
            }
        }
        other => other,
    }
}

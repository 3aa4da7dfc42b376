use serde_json::json;

use super::*;

const LISTS: &str = "
understood:
  rank: {type: size}
  mode: {type: \"'all' or list of name or null\"}
unsupported:
  bias: {default: none, meaning: trained biases}
harmless: [seed, log_*]
defaults: {steps: 3}
";

fn review(settings: Value) -> Result<Option<String>, String> {
    let catalog = Catalog::built_in(LISTS);
    catalog.review("file", settings.as_object().unwrap()).map_err(|error| error.to_string())
}

#[test]
fn listed_keys_and_defaults_pass_in_silence() {
    let settings =
        json!({"rank": 8.0, "mode": ["a"], "bias": "none", "log_dir": "x", "steps": 3, "new": false});
    assert_eq!(review(settings), Ok(None));
}

#[test]
fn a_wrong_type_and_an_unsupported_setting_are_errors_that_name_the_key() {
    assert_eq!(
        review(json!({"rank": null})).unwrap_err(),
        "file: rank must be a whole number from 1, not null"
    );
    assert!(review(json!({"mode": ["a b"]})).unwrap_err().contains("mode must be \"all\" or a list"));
    assert!(review(json!({"bias": "all"})).unwrap_err().contains("bias = \"all\" (trained biases)"));
}

#[test]
fn unknown_keys_are_named_and_stay_text() {
    let warning = review(json!({"steps": 4, "seeds": 1, "\u{1b}[2J": "\u{9b}"})).unwrap().unwrap();
    assert!(warning.contains("steps = 4, seeds = 1") && !warning.contains(char::is_control), "{warning}");
}

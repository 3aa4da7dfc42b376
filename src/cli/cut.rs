//! The options that make a small model for debugging.

use crate::job::Cut;
use crate::steps::cut::MOST_LAYERS;

#[derive(clap::Args)]
#[command(next_help_heading = "Cutting")]
pub struct CutArgs {
    /// Keep the first N layers, or a list counted from 0, such as 0-2,60
    #[arg(long, value_name = "N|LIST", value_parser = layers)]
    layers: Option<Layers>,
    /// Keep the first N routed experts of each layer
    #[arg(long, value_name = "N")]
    experts: Option<usize>,
}

#[derive(Clone)]
struct Layers(Vec<usize>);

impl CutArgs {
    pub fn cut(&self) -> Cut {
        Cut { layers: self.layers.clone().map(|layers| layers.0), experts: self.experts, ..Cut::default() }
    }
}

fn layers(text: &str) -> Result<Layers, String> {
    let number = |word: &str| word.trim().parse().ok().filter(|number| *number <= MOST_LAYERS);
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(number(first)?..=number(last)?).filter(|range| !range.is_empty())
    };
    let listed =
        || text.trim().trim_matches(['[', ']']).split_terminator(',').map(range).collect::<Option<Vec<_>>>();
    let layers = number(text).map(|count| Vec::from_iter(0..count));
    let layers = layers.or_else(|| Some(listed()?.into_iter().flatten().take(MOST_LAYERS + 1).collect()));
    let expected = || format!("expected a count from 1 to {MOST_LAYERS}, or a list such as 0-2,60");
    layers.filter(|layers| !layers.is_empty()).map(Layers).ok_or_else(expected)
}

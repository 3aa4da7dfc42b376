//! A diff as one HTML page, with heat maps of layers by modules and by experts.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display, Formatter};

use super::{COLUMNS, figures, headline, remarks, tables};
use crate::cli::page::{MOST_ROWS, Text, frame, list};
use crate::diff::{Change, Diff, Group};

/// The height of a row, and the width of a letter of the labels.
const ROW: usize = 14;
const LETTER: usize = 7;
/// The room for the layers' numbers, and about the room for the cells.
const MARGIN: usize = 34;
const WIDTH: usize = 860;
/// Longer labels are cut. Each cell's tooltip has the whole.
const LONGEST_LABEL: usize = 44;
/// As many as page.css has colours.
const SHADES: usize = 9;

pub struct Page<'a>(pub &'a Diff);

impl Display for Page<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let diff = self.0;
        frame(f, "zoo diff", |f| {
            writeln!(f, "<h1>What moved</h1><p>{}</p>", Text(&headline(diff)))?;
            let [a, b] = [&diff.a, &diff.b].map(|source| Text(source));
            writeln!(f, "<dl><dt>A</dt><dd><code>{a}</code></dd><dt>B</dt><dd><code>{b}</code></dd></dl>")?;
            list(f, &remarks(diff))?;
            heat_map(f, "modules", &diff.cells)?;
            heat_map(f, "experts", &diff.experts)?;
            writeln!(f, "<h2>The largest changes</h2>")?;
            tables(diff)
                .iter()
                .filter(|(_, groups)| !groups.is_empty())
                .try_for_each(|(title, groups)| table(f, title, groups))
        })
    }
}

fn table(f: &mut Formatter<'_>, title: &str, groups: &[&Group]) -> fmt::Result {
    let (shown, all) = (groups.len().min(MOST_ROWS), groups.len());
    let count = if shown < all { format!("the first {shown} of {all}") } else { all.to_string() };
    let open = if all <= 20 { " open" } else { "" };
    writeln!(f, "<details{open}><summary>By {title} ({count})</summary><table>")?;
    writeln!(f, "<tr><th>{title}</th><th>{}</th></tr>", COLUMNS.join("</th><th>"))?;
    for group in &groups[..shown] {
        let [relative, cosine, share] = figures(&group.change);
        let name = Text(&group.name);
        writeln!(
            f,
            "<tr><td><code>{name}</code></td><td>{relative}</td><td>{cosine}</td><td>{}</td></tr>",
            Text(&share)
        )?;
    }
    writeln!(f, "</table></details>")
}

/// Colours by the logarithm of the relative change, between the least and the most of one map.
struct Scale([f64; 2]);

impl Scale {
    fn of(cells: &[Group]) -> Self {
        let measured = || cells.iter().map(|cell| cell.change.order()).filter(|it| it.is_normal());
        Self([measured().reduce(f64::min), measured().reduce(f64::max)].map(|end| end.unwrap_or(1.0)))
    }

    fn class(&self, change: &Change) -> String {
        let [least, most] = self.0;
        match change.order() {
            _ if !change.has_moved() => "still".into(),
            f64::INFINITY => "wild".into(),
            relative => {
                let place = if most > least { (relative / least).log(most / least) } else { 0.5 };
                format!("shade{}", ((place * SHADES as f64) as usize).min(SHADES - 1))
            }
        }
    }

    fn legend(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, r#"<p class="scale"><i class="still"></i> did not move &emsp; {:.1e} "#, self.0[0])?;
        (0..SHADES).try_for_each(|shade| write!(f, r#"<i class="shade{shade}"></i>"#))?;
        writeln!(
            f,
            r#" {:.1e} relative change &emsp; <i class="wild"></i> from zero, or not finite</p>"#,
            self.0[1]
        )
    }
}

fn heat_map(f: &mut Formatter<'_>, title: &str, cells: &[Group]) -> fmt::Result {
    fn column_of(cell: &Group) -> (Option<usize>, &str) {
        (cell.expert, if cell.expert.is_some() { "" } else { &cell.name })
    }
    fn numbered<T: Ord>(keys: impl Iterator<Item = T>) -> BTreeMap<T, usize> {
        BTreeSet::from_iter(keys).into_iter().zip(0..).collect()
    }
    let (rows, columns) =
        (numbered(cells.iter().map(|cell| cell.layer)), numbered(cells.iter().map(column_of)));
    let Some(longest) = columns.keys().map(|(_, name)| name.chars().count().clamp(3, LONGEST_LABEL)).max()
    else {
        return Ok(());
    };
    // The labels lean at 45 degrees.
    let (top, cell) =
        (longest * LETTER * 3 / 4 + ROW, ((WIDTH - longest * LETTER / 2) / columns.len()).clamp(3, 40));
    let (width, height) = (MARGIN + cell * columns.len() + top, top + ROW * rows.len());
    let scale = Scale::of(cells);
    writeln!(f, "<h2>Layers by {title}</h2>")?;
    scale.legend(f)?;
    writeln!(
        f,
        r#"<figure><svg class="heat" width="{width}" height="{height}" role="img" aria-label="Layers by {title}">"#
    )?;
    for ((expert, name), column) in columns.iter().step_by((ROW + 2).div_ceil(cell).next_power_of_two()) {
        let label = expert.map_or(name.chars().take(LONGEST_LABEL).collect(), |expert| expert.to_string());
        let (x, y) = (MARGIN + column * cell + cell / 2, top - 4);
        writeln!(
            f,
            r#"<text class="column" transform="translate({x} {y}) rotate(-45)">{}</text>"#,
            Text(&label)
        )?;
    }
    for (layer, row) in &rows {
        writeln!(
            f,
            r#"<text x="{}" y="{}">{}</text>"#,
            MARGIN - 6,
            top + (row + 1) * ROW - 3,
            layer.unwrap_or(0)
        )?;
    }
    for group in cells {
        let (x, y) = (MARGIN + columns[&column_of(group)] * cell, top + rows[&group.layer] * ROW);
        let layer = group
            .layer
            .filter(|_| group.expert.is_none())
            .map_or(String::new(), |it| format!("layer {it}, "));
        let [relative, _, share] = figures(&group.change);
        let (class, tip) =
            (scale.class(&group.change), format!("{layer}{}: {relative}, {share} of the values", group.name));
        let size = format!(r#"width="{}" height="{}""#, cell - usize::from(cell > 8), ROW - 1);
        writeln!(f, r#"<rect class="{class}" x="{x}" y="{y}" {size}><title>{}</title></rect>"#, Text(&tip))?;
    }
    writeln!(f, "</svg></figure>")
}

//! What the pages of `--report` share. They have no script and nothing to fetch, and all text goes through [`Text`].

use std::fmt::{self, Display, Formatter};
use std::fs;
use std::path::Path;

use crate::engine::write_whole;
use crate::error::{AddContext, Result, ensure};
use crate::format::check_output_file;

const STYLE: &str = include_str!("page.css");
/// Longer lists are cut: the JSON has them whole.
pub const MOST_ROWS: usize = 500;

/// Text that stays text, in an element or an attribute.
pub struct Text<'a>(pub &'a str);

impl Display for Text<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '&' => f.write_str("&amp;"),
            '<' => f.write_str("&lt;"),
            '>' => f.write_str("&gt;"),
            '"' => f.write_str("&quot;"),
            '\'' => f.write_str("&#39;"),
            _ if c.is_control() => c.escape_default().fmt(f),
            _ => c.fmt(f),
        })
    }
}

pub fn frame(
    f: &mut Formatter<'_>,
    title: &str,
    body: impl FnOnce(&mut Formatter<'_>) -> fmt::Result,
) -> fmt::Result {
    writeln!(f, "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">")?;
    writeln!(f, r#"<meta name="viewport" content="width=device-width, initial-scale=1">"#)?;
    writeln!(f, "<title>{}</title>", Text(title))?;
    writeln!(f, "<style>\n{STYLE}</style>\n</head>\n<body>")?;
    body(f)?;
    writeln!(f, "<footer>zoo {}</footer>\n</body>\n</html>", env!("CARGO_PKG_VERSION"))
}

pub fn list(f: &mut Formatter<'_>, lines: &[String]) -> fmt::Result {
    if lines.is_empty() {
        return Ok(());
    }
    writeln!(f, "<ul>")?;
    lines.iter().take(MOST_ROWS).try_for_each(|line| writeln!(f, "<li>{}</li>", Text(line)))?;
    if lines.len() > MOST_ROWS {
        writeln!(f, "<li>and {} more, which --json lists</li>", lines.len() - MOST_ROWS)?;
    }
    writeln!(f, "</ul>")
}

/// Fails, before the work, if the page could not be written or would replace something else.
pub fn check_report(path: &Path) -> Result<()> {
    check_output_file(path)?;
    // The page is written through a link.
    let real = path.canonicalize().unwrap_or_else(|_| path.into());
    let is_page = real
        .extension()
        .is_some_and(|end| end.eq_ignore_ascii_case("html") || end.eq_ignore_ascii_case("htm"));
    ensure!(
        !path.is_dir() && (is_page || !path.is_file() || path.metadata()?.len() == 0),
        "--report would replace {}, which is no HTML page", path.display();
        "give a name that ends in .html"
    );
    path.parent()
        .map_or(Ok(()), fs::create_dir_all)
        .with_context(|| format!("cannot write {}", path.display()))
}

/// An earlier page stays until the new one is whole. A device or a pipe is written as it is.
pub fn write_report(path: &Path, page: &str) -> Result<()> {
    let written = match path.is_symlink() || (path.exists() && !path.is_file()) {
        true => fs::write(path, page).context(path.display()),
        false => write_whole(path, page.as_bytes()),
    };
    written.context("cannot write the report")
}

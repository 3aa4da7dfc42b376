//! From a file's text to its syntax: definitions and statements.
//!
//! A [`Cursor`] walks the text once. [`rule`] reads names and shapes with it, and [`expr`] expressions.

mod cursor;
mod expr;
mod rule;

use std::sync::Arc;

use self::cursor::{Cursor, is_word};
use super::memory::EXPERT;
use super::span::{Span, Text};
use super::syntax::{Body, Definition, DefinitionKind, File, Statement};
use super::terms::{Framework, Role, Section, Side};
use crate::error::{Result, ensure};

/// The version of the language, which every file states.
const VERSION: &str = "1";
pub const MAX_FILE_BYTES: usize = 256 << 10;
const MAX_WORDS: usize = 64;
/// The words with which a rule starts.
const ROLES: [(&str, Role); 11] = [
    ("embedding", Role::Embedding),
    ("head", Role::Head),
    ("norm", Role::Norm),
    ("linear", Role::Linear),
    ("precise", Role::Precise),
    ("expert", Role::Expert),
    ("router", Role::Router),
    ("router_bias", Role::RouterBias),
    ("bias", Role::Bias),
    ("indices", Role::Indices),
    ("param", Role::Param),
];

pub fn parse(path: &str, content: &str, built_in: bool) -> Result<File> {
    ensure!(content.len() <= MAX_FILE_BYTES, "{path} is larger than the limit of {MAX_FILE_BYTES} bytes");
    let mut cursor =
        Cursor::new(Arc::new(Text { path: path.to_owned(), content: content.to_owned(), built_in }));
    cursor.version()?;
    let mut file = File::default();
    loop {
        cursor.end_line()?;
        cursor.skip_lines();
        if cursor.rest().is_empty() {
            return Ok(file);
        }
        let start = cursor.at;
        if cursor.eat("family") {
            if !file.model_types.is_empty() {
                return Err(cursor.since(start).error("a file has only one `family` line"));
            }
            file.model_types = cursor.commas(Cursor::model_type)?;
            cursor.expect("for")?;
            let frameworks = Framework::ALL.map(|framework| (framework.name(), framework));
            file.frameworks = cursor.commas(|this| this.one_of(&frameworks))?;
        } else if cursor.eat("include") {
            file.includes.extend(cursor.commas(|this| this.word("the name of a mapping file"))?);
        } else {
            file.definitions.push(cursor.definition()?);
        }
    }
}

impl Cursor {
    fn version(&mut self) -> Result<()> {
        self.skip_lines();
        if !self.eat("zoo") {
            return Err(self.expected(&format!("`zoo {VERSION}`, with which a mapping file starts")));
        }
        let version = self.word("a version")?;
        if version.as_str() != VERSION {
            let message = format!("this zoo reads version {VERSION} of the mapping language");
            return Err(version.error(message).hint("upgrade zoo"));
        }
        Ok(())
    }

    fn model_type(&mut self) -> Result<Span> {
        self.start();
        let name = self.take_while(|c| is_word(c) || c == '-');
        if name.range.is_empty() { Err(self.expected("a model_type")) } else { Ok(name) }
    }

    fn definition(&mut self) -> Result<Definition> {
        let start = self.at;
        let (kind, name, parameters, body) = if self.eat("let") {
            (DefinitionKind::Value, self.one_or_two_words("a name")?, self.parameters()?, self.assigned()?)
        } else if self.eat("variant") {
            (DefinitionKind::Value, self.word("a name")?, Vec::new(), self.variant_values()?)
        } else if self.eat("block") {
            (DefinitionKind::Block, self.word("a name")?, self.parameters()?, Body::Block(self.block()?))
        } else if self.eat("flag") {
            (DefinitionKind::Flag, self.flag_name()?, Vec::new(), self.assigned()?)
        } else if self.eat("default") {
            (DefinitionKind::Default, self.one_or_two_words("a key")?, Vec::new(), self.assigned()?)
        } else if self.eat("memory") {
            (DefinitionKind::Memory, self.memory_name()?, Vec::new(), self.words("or")?)
        } else if self.eat("parts") {
            (DefinitionKind::Parts, self.dotted_name()?, Vec::new(), self.words(",")?)
        } else if self.eat("stage") {
            (DefinitionKind::Stage, self.dotted_name()?, Vec::new(), self.stage()?)
        } else {
            return Err(self.expected(
                "`family`, `include`, `let`, `variant`, `default`, `flag`, `memory`, `parts`, `stage` or `block`",
            ));
        };
        Ok(Definition { kind, name, parameters, body, text: self.since(start) })
    }

    fn parameters(&mut self) -> Result<Vec<Span>> {
        if !self.eat_here("(") {
            return Ok(Vec::new());
        }
        self.until(")", |this| this.commas(|this| this.word("a name")))
    }

    fn flag_name(&mut self) -> Result<Span> {
        self.start();
        if !self.rest().starts_with("--") {
            return Err(self.expected("a flag, such as --num-layers"));
        }
        Ok(self.take_while(|c| is_word(c) || c == '-'))
    }

    /// `key` or `key.inner`. No expression can name the second kind of value, so only zoo reads it.
    /// A field of `run_config` may lie within another: `run_config.vision_config.vision_use_head`.
    fn one_or_two_words(&mut self, what: &str) -> Result<Span> {
        let first = self.word(what)?;
        if self.eat_here(".") {
            self.word(what)?;
            while first.as_str() == "run_config" && self.eat_here(".") {
                self.word(what)?;
            }
        }
        Ok(self.since(first.range.start))
    }

    /// Whole words of a tensor's name, such as `experts.local_experts.[E]`.
    fn dotted_name(&mut self) -> Result<Span> {
        let start = self.start();
        while !self.take_while(|c| is_word(c) || ".-/".contains(c)).range.is_empty() || self.eat_here(EXPERT)
        {
        }
        let name = self.since(start);
        if name.as_str().split('.').any(str::is_empty) {
            self.at = start;
            return Err(self.expected("words with dots between them, such as in_proj.weight"));
        }
        Ok(name)
    }

    /// The words that a `memory` line renames, and `for megatron` if it holds for only one framework.
    fn memory_name(&mut self) -> Result<Span> {
        let name = self.dotted_name()?;
        if !self.eat("for") {
            return Ok(name);
        }
        self.one_of(&Framework::ALL.map(|framework| (framework.name(), ())))?;
        Ok(self.since(name.range.start))
    }

    /// `= a, b`, or with another joint than the comma.
    fn words(&mut self, joint: &str) -> Result<Body> {
        self.equals_sign()?;
        let mut words = vec![self.dotted_name()?];
        while self.eat_joint(joint) {
            let next = self.dotted_name()?;
            if words.len() == MAX_WORDS {
                return Err(next.error(format!("this passes the limit of {MAX_WORDS} names")));
            }
            if words.iter().any(|earlier| earlier.as_str() == next.as_str()) {
                return Err(next.error(format!("{next:?} stands twice")));
            }
            words.push(next);
        }
        Ok(Body::Words(words))
    }

    fn stage(&mut self) -> Result<Body> {
        self.equals_sign()?;
        let start = self.start();
        self.one_of(&[("first", ()), ("last", ())])?;
        Ok(Body::Words(vec![self.since(start)]))
    }

    fn equals_sign(&mut self) -> Result<()> {
        self.expect("=")?;
        self.skip_lines();
        Ok(())
    }

    fn assigned(&mut self) -> Result<Body> {
        self.equals_sign()?;
        self.expr().map(Body::Expr)
    }

    fn variant_values(&mut self) -> Result<Body> {
        self.equals_sign()?;
        self.commas(Self::expr).map(Body::Variant)
    }

    fn block(&mut self) -> Result<Vec<Statement>> {
        self.expect("{")?;
        let opening = self.since(self.at - 1);
        self.nested(|this| {
            let mut statements = Vec::new();
            loop {
                this.skip_lines();
                if this.eat("}") {
                    return Ok(statements);
                }
                if this.rest().is_empty() {
                    return Err(opening.error("this brace is never closed"));
                }
                statements.push(this.statement()?);
                this.end_line()?;
            }
        })
    }

    fn statement(&mut self) -> Result<Statement> {
        let word = self.word("a rule or a statement")?;
        Ok(match word.as_str() {
            "let" => {
                let name = self.word("a name")?;
                self.equals_sign()?;
                Statement::Let { name, value: self.expr()? }
            }
            "use" => Statement::Use { block: self.word("a block's name")?, arguments: self.arguments()? },
            "if" => self.conditional()?,
            "for" => {
                let index = self.word("a name")?;
                self.expect("in")?;
                Statement::For { index, over: self.expr()?, body: self.block()? }
            }
            "under" => self.under()?,
            "section" => {
                let name = self.word("a section's name, such as vision")?;
                let section = Section::from_name(name.as_str()).ok_or_else(|| {
                    let most = Section::MAX_NAME;
                    name.error(format!(
                        "a section's name is in lower case, at most {most} long, and not `language`"
                    ))
                })?;
                Statement::Section { section, body: self.block()? }
            }
            "unchanged" => Statement::Unchanged(self.block()?),
            "stack" => {
                self.expect("by")?;
                Statement::Stack { kinds: self.expr()?, body: self.block()? }
            }
            "require" => {
                let condition = self.expr()?;
                self.expect(",")?;
                self.skip_lines();
                let message = self.expr()?;
                let way_out = if self.eat_joint(",") { Some(self.expr()?) } else { None };
                Statement::Require { condition, message, way_out }
            }
            "note" => Statement::Note(self.expr()?),
            "copy" | "optional" | "sharded" => {
                if word.as_str() != "copy" {
                    self.expect("copy")?;
                }
                let side = if word.as_str() == "sharded" { Side::Sharded } else { Side::Hf };
                let name = self.name()?;
                self.expect("of")?;
                Statement::Copy { side, optional: word.as_str() == "optional", name, of: self.name()? }
            }
            "ignore" => Statement::Ignore(self.name()?),
            "initial" => {
                let rule = self.lone_tensor()?;
                self.expect("=")?;
                Statement::Initial { rule, value: self.expr()? }
            }
            "extra_state" => Statement::ExtraState(self.name()?),
            other => match ROLES.into_iter().find(|(word, _)| *word == other) {
                Some((_, role)) => Statement::Rule(self.rule(role)?),
                None => {
                    let roles = ROLES.map(|(word, _)| word).join(", ");
                    let error = word.error(format!("`{other}` starts no statement"));
                    return Err(error.hint(format!("a rule starts with its tensors' role: {roles}")));
                }
            },
        })
    }

    fn under(&mut self) -> Result<Statement> {
        let hf = self.name()?;
        let sharded = if self.eat_joint("<=>") { self.name()? } else { hf.clone() };
        if hf.marks_layer() && !sharded.marks_layer() {
            return Err(hf.span.error("a mark such as @pp belongs on the right of `<=>`"));
        }
        Ok(Statement::Under { hf, sharded, body: self.block()? })
    }

    fn conditional(&mut self) -> Result<Statement> {
        let (condition, then) = (self.expr()?, self.block()?);
        let otherwise = match self.eat_joint("else") {
            true if self.eat("if") => vec![self.nested(Self::conditional)?],
            true => self.block()?,
            false => Vec::new(),
        };
        Ok(Statement::If { condition, then, otherwise })
    }
}

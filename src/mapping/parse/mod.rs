//! From a file's text to its syntax: definitions and statements.

mod cursor;
mod expr;
mod rule;

use std::sync::Arc;

use self::cursor::{Cursor, is_word};
use super::family::Target;
use super::layout::{Role, Section, Side};
use super::span::Text;
use super::syntax::{Body, Definition, DefinitionKind, File, Statement};
use crate::error::{Result, ensure};

/// The version of the language, which every file states.
const VERSION: &str = "1";
pub const MAX_FILE_BYTES: usize = 256 << 10;

pub fn parse(path: &str, content: &str) -> Result<File> {
    ensure!(content.len() <= MAX_FILE_BYTES, "{path} is larger than the limit of {MAX_FILE_BYTES} bytes");
    let mut cursor = Cursor::new(Arc::new(Text { path: path.to_owned(), content: content.to_owned() }));
    cursor.skip_lines();
    if !cursor.eat("zoo") {
        return Err(cursor.expected(&format!("`zoo {VERSION}`, with which a mapping file starts")));
    }
    let version = cursor.word("a version")?;
    if version.as_str() != VERSION {
        let message = format!("this zoo reads version {VERSION} of the mapping language");
        return Err(version.error(message).hint("upgrade zoo"));
    }
    let mut file = File::default();
    loop {
        cursor.end_line()?;
        cursor.skip_lines();
        if cursor.rest().is_empty() {
            return Ok(file);
        } else if file.model_types.is_empty() && cursor.eat("family") {
            file.model_types = cursor.commas(|this| {
                this.start();
                let name = this.take_while(|c| is_word(c) || c == '-');
                if name.range.is_empty() { Err(this.expected("a model_type")) } else { Ok(name) }
            })?;
            cursor.expect("for")?;
            file.targets =
                cursor.commas(|this| this.one_of(&Target::ALL.map(|target| (target.name(), target))))?;
        } else if cursor.eat("include") {
            file.includes.extend(cursor.commas(|this| this.word("the name of a mapping file"))?);
        } else {
            file.definitions.push(cursor.definition()?);
        }
    }
}

impl Cursor {
    fn definition(&mut self) -> Result<Definition> {
        let keyword = ["let", "variant", "block", "flag", "default"].into_iter().find(|word| self.eat(word));
        let kind = match keyword {
            Some("block") => DefinitionKind::Block,
            Some("flag") => DefinitionKind::Flag,
            Some("default") => DefinitionKind::Default,
            Some(_) => DefinitionKind::Value,
            None => {
                return Err(
                    self.expected("`family`, `include`, `let`, `variant`, `default`, `flag` or `block`")
                );
            }
        };
        let name = if kind == DefinitionKind::Flag {
            self.start();
            if !self.rest().starts_with("--") {
                return Err(self.expected("a flag, such as --num-layers"));
            }
            self.take_while(|c| is_word(c) || c == '-')
        } else {
            let start = self.word("a name")?.range.start;
            if kind == DefinitionKind::Default && self.eat_here(".") {
                self.word("a key")?;
            }
            self.since(start)
        };
        let mut parameters = Vec::new();
        if matches!(keyword, Some("let" | "block")) && self.eat_here("(") {
            parameters = self.until(")", |this| this.commas(|this| this.word("a name")))?;
        }
        if kind == DefinitionKind::Block {
            return Ok(Definition { kind, name, parameters, body: Body::Block(self.block()?) });
        }
        self.expect("=")?;
        self.skip_lines();
        let body = match keyword {
            Some("variant") => Body::Variant(self.commas(Self::expr)?),
            _ => Body::Expr(self.expr()?),
        };
        Ok(Definition { kind, name, parameters, body })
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
                self.expect("=")?;
                Statement::Let { name, value: self.expr()? }
            }
            "use" => Statement::Use { block: self.word("a block's name")?, arguments: self.arguments()? },
            "if" => self.conditional()?,
            "for" => {
                let index = self.word("a name")?;
                self.expect("in")?;
                Statement::For { index, over: self.expr()?, body: self.block()? }
            }
            "under" => {
                let hf = self.name(false)?;
                let sharded = if self.eat_joint("<=>") { self.name(false)? } else { hf.clone() };
                Statement::Under { hf, sharded, body: self.block()? }
            }
            "section" => {
                let section = self.one_of(&[("mtp", Section::Mtp), ("vision", Section::Vision)])?;
                Statement::Section { section, body: self.block()? }
            }
            "unchanged" => Statement::Unchanged(self.block()?),
            "require" => {
                let condition = self.expr()?;
                self.expect(",")?;
                self.skip_lines();
                Statement::Require { condition, message: self.expr()? }
            }
            "note" => Statement::Note(self.expr()?),
            "copy" | "optional" | "sharded" => {
                if word.as_str() != "copy" {
                    self.expect("copy")?;
                }
                let side = if word.as_str() == "sharded" { Side::Sharded } else { Side::Hf };
                let name = self.name(false)?;
                self.expect("of")?;
                Statement::Copy { side, optional: word.as_str() == "optional", name, of: self.name(false)? }
            }
            "ignore" => Statement::Ignore(self.name(false)?),
            "state" => Statement::State(self.name(false)?),
            other => match Role::ALL.into_iter().find(|role| role.name() == other) {
                Some(role) => Statement::Rule(self.rule(role)?),
                None => {
                    let roles = Role::ALL.map(Role::name).join(", ");
                    let error = word.error(format!("`{other}` starts no statement"));
                    return Err(error.hint(format!("a rule starts with its tensors' role: {roles}")));
                }
            },
        })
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

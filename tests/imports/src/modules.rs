//! Reads which modules of a crate import which. Code under `#[cfg(test)]` is left out.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// A path from the crate's root, which is the empty one.
pub type ModulePath = Vec<String>;

pub struct Import {
    pub from: ModulePath,
    pub to: ModulePath,
    pub file: PathBuf,
}

/// Every path in a `use`, a type, an expression or a macro call that leads to another module.
pub fn imports(root: &Path) -> Vec<Import> {
    let mut reader = Reader::default();
    reader.read_file(root, root.parent().unwrap(), &[]);
    for import in &mut reader.imports {
        while !reader.modules.contains(&import.to) {
            import.to.pop();
        }
    }
    reader.imports.retain(|import| import.from != import.to);
    reader.imports
}

#[derive(Default)]
struct Reader {
    modules: BTreeSet<ModulePath>,
    /// Until all modules are known, `to` goes on past the module to the item.
    imports: Vec<Import>,
}

impl Reader {
    /// `folder` holds the files of the module's children.
    fn read_file(&mut self, file: &Path, folder: &Path, module: &[String]) {
        let source = std::fs::read_to_string(file).unwrap();
        self.modules.insert(module.into());
        self.read(source.parse().unwrap(), file, folder, module);
    }

    fn read(&mut self, stream: TokenStream, file: &Path, folder: &Path, module: &[String]) {
        let tokens: Vec<TokenTree> = stream.into_iter().collect();
        let mut rest = tokens.as_slice();
        while let Some((first, tail)) = rest.split_first() {
            rest = match (first, tail) {
                (TokenTree::Punct(_), [TokenTree::Group(attribute), item @ ..])
                    if attribute.to_string().replace(' ', "") == "[cfg(test)]" =>
                {
                    skip_item(item)
                }
                (TokenTree::Ident(word), [TokenTree::Group(_), after @ ..]) if word == "pub" => {
                    after
                }
                (TokenTree::Ident(word), [name, body, after @ ..]) if word == "mod" => {
                    let child = [module, &[name.to_string()]].concat();
                    let folder = folder.join(name.to_string());
                    if let TokenTree::Group(body) = body {
                        self.modules.insert(child.clone());
                        self.read(body.stream(), file, &folder, &child);
                    } else if folder.with_extension("rs").exists() {
                        self.read_file(&folder.with_extension("rs"), &folder, &child);
                    } else {
                        self.read_file(&folder.join("mod.rs"), &folder, &child);
                    }
                    after
                }
                (TokenTree::Ident(_), _) if after_separator(tail).is_some() => {
                    let mut paths = Vec::new();
                    let after = expand_path(rest, module.into(), &mut paths);
                    self.imports.extend(paths.into_iter().map(|to| Import {
                        from: module.into(),
                        to,
                        file: file.into(),
                    }));
                    after
                }
                (TokenTree::Group(group), _) => {
                    self.read(group.stream(), file, folder, module);
                    tail
                }
                _ => tail,
            };
        }
    }
}

/// Adds each path that `a::b::{c, d::e}` stands for, and returns the tokens after it.
fn expand_path<'a>(
    tokens: &'a [TokenTree],
    mut prefix: ModulePath,
    paths: &mut Vec<ModulePath>,
) -> &'a [TokenTree] {
    match tokens {
        [TokenTree::Ident(segment), rest @ ..] => {
            match segment.to_string().as_str() {
                "crate" => prefix.clear(),
                "super" => drop(prefix.pop()),
                "self" => {}
                name => prefix.push(name.into()),
            }
            if let Some(rest) = after_separator(rest) {
                return expand_path(rest, prefix, paths);
            }
            paths.push(prefix);
            rest
        }
        [TokenTree::Group(list), rest @ ..] => {
            let list: Vec<TokenTree> = list.stream().into_iter().collect();
            for item in list.split(|token| is_punct(token, ',')) {
                if !item.is_empty() {
                    expand_path(item, prefix.clone(), paths);
                }
            }
            rest
        }
        // A glob, or generic arguments.
        _ => {
            paths.push(prefix);
            tokens
        }
    }
}

fn after_separator(tokens: &[TokenTree]) -> Option<&[TokenTree]> {
    match tokens {
        [a, b, rest @ ..] if is_punct(a, ':') && is_punct(b, ':') => Some(rest),
        _ => None,
    }
}

fn skip_item(tokens: &[TokenTree]) -> &[TokenTree] {
    let end = tokens.iter().position(|token| match token {
        TokenTree::Group(group) => group.delimiter() == Delimiter::Brace,
        _ => is_punct(token, ';'),
    });
    end.map_or(&[], |end| &tokens[end + 1..])
}

fn is_punct(token: &TokenTree, expected: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == expected)
}

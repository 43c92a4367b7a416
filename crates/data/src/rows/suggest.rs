//! Suggests flags for a row whose fields make no known kind of example.

use super::row_templates::ROW;

/// Returns a sentence with the flags that would most likely train a row with these field `names`.
pub(super) fn suggest_flags<'a>(names: &'a [String]) -> String {
    const QUESTIONS: [&str; 8] =
        ["instruction", "question", "query", "problem", "prompt", "request", "input", "source"];
    const CONTEXTS: [&str; 3] = ["context", "input", "passage"];
    const ANSWERS: [&str; 8] =
        ["response", "completion", "output", "reply", "solution", "answer", "summary", "target"];
    const WHOLE: [&str; 8] =
        ["conversation", "dialog", "dialogue", "chat", "content", "body", "document", "story"];

    // Only names that need no quoting in a shell or in Jinja go into a command.
    let is_plain = |name: &&str| {
        name.len() <= 40
            && !name.is_empty()
            && name.chars().all(|c| c.is_alphanumeric() || "_-. ".contains(c))
    };
    let mut names: Vec<&str> = names.iter().map(|name| name.trim()).filter(is_plain).collect();
    names.retain(|name| !["id", "index", "idx"].contains(&name.to_lowercase().as_str()));
    if let [outer @ ("data" | "rows" | "records" | "examples")] = names[..] {
        return format!(
            "If the rows are the list in `{outer}`, save that list alone, or give the folder a card with `field: {outer}`"
        );
    }
    let mut take = |known: &[&str]| {
        let index =
            known.iter().find_map(|known| names.iter().position(|name| name.eq_ignore_ascii_case(known)));
        index.map(|index| names.remove(index))
    };
    let (answer, question, context, whole) =
        (take(&ANSWERS), take(&QUESTIONS), take(&CONTEXTS), take(&WHOLE));
    if let (None, Some(whole)) =
        (answer, whole.or(names.first().copied().filter(|_| names.len() == 1 && question.is_none())))
    {
        return format!("If `{whole}` holds the whole text or chat, give --dataset_text_field '{whole}'");
    }
    let mut others = whole.into_iter().chain(names);
    let mut variable =
        |known: Option<&'a str>, otherwise| match known.or_else(|| others.next()).unwrap_or(otherwise) {
            name if name.starts_with(char::is_alphabetic) && !name.contains(['-', '.', ' ']) => {
                format!("{{{{ {name} }}}}")
            }
            name => format!("{{{{ {ROW}[\"{name}\"] }}}}"),
        };
    let mut prompt = variable(question, "question");
    if context.is_some() {
        prompt = format!("{prompt}\\n{}", variable(context, "context"));
    }
    format!(
        "Make a user's turn and a reply of them, as with --prompt_template '{prompt}' --completion_template '{}'",
        variable(answer, "answer")
    )
}

//! Prompts for generation: the files that hold them, and their tokens.

use serde_json::{Value, json};
use shardtune_data::{Prompt, PromptTokenizer, read_prompts, read_prompts_from, read_tools};

use super::{Case, LIMITS};

/// This also writes the tools, and an argument.
const WITH_TOOLS: &str = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{{ mood }}\
    {% for m in messages %}<turn>{{ m.role }}:{{ m.content }}<end>{% endfor %}\
    {% if add_generation_prompt %}<turn>assistant:{% endif %}";

impl Case {
    /// Returns what a model reads of `prompt`.
    fn prompt_text(&self, prompt: &Prompt, was_trained_raw: bool) -> anyhow::Result<String> {
        let tokens = PromptTokenizer::new(&self.tokenizer, LIMITS, was_trained_raw)?
            .tokenize(std::slice::from_ref(prompt))?
            .remove(0);
        Ok(self.tokenizer.inner().decode(&tokens, false).unwrap())
    }
}

fn prompt(row: &Value) -> anyhow::Result<Prompt> {
    Ok(read_prompts_from("rows", row.to_string().as_bytes())?.remove(0))
}

fn turns(turns: &[(&str, &str)]) -> Value {
    turns.iter().map(|(role, content)| json!({"role": role, "content": content})).collect()
}

#[test]
fn files_as_people_save_them_give_the_same_prompts() {
    let case = Case::new();
    let utf16 =
        "\u{feff}{\"prompt\": \"[a] é\"}\r\n{\"prompt\": \"b\"}".encode_utf16().flat_map(u16::to_le_bytes);
    let utf16 = Vec::from_iter(utf16);
    for (name, content) in [
        ("a.txt", "\u{feff}[a] é\r\n\r\nb\r\n\r\n".as_bytes()),
        ("text", "[a] é\nb".as_bytes()),
        ("a.jsonl", "{\"prompt\": \"[a] é\"}\n\n{\"text\": \"b\"}\n".as_bytes()),
        ("a.json", r#"["[a] é", {"messages": [{"role": "user", "content": "b"}]}]"#.as_bytes()),
        ("list", "\u{feff}\n[\n  \"[a] é\",\n  \"b\"\n]".as_bytes()),
        ("utf16", &utf16),
        ("a.csv", "id,Prompt\n1,[a] é\n2,b\n".as_bytes()),
    ] {
        let prompts = read_prompts(case.write(name, content).as_ref()).unwrap();
        assert_eq!(Vec::from_iter(prompts.iter().map(Prompt::shown)), ["[a] é", "b"], "{name}");
    }
}

#[test]
fn a_row_for_training_loses_its_answer() {
    let case = Case::new();
    let (asked, answered) = (turns(&[("user", "q")]), turns(&[("user", "q"), ("assistant", "a")]));
    let other = turns(&[("user", "q"), ("assistant", "b")]);
    for row in [
        json!({"prompt": "q"}),
        json!({"prompt": asked}),
        json!({"prompt": asked, "completion": turns(&[("assistant", "a")]), "label": false}),
        json!({"prompt": "quoted", "messages": answered}),
        json!({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]}),
        json!({"instruction": "q", "input": "", "output": "a", "text": "q a"}),
        json!({"chosen": answered, "rejected": other}),
        json!({"prompt": "<s><turn>user:q<end>\n<turn>assistant:", "completion": "a"}),
    ] {
        let text = case.prompt_text(&prompt(&row).unwrap(), false).unwrap();
        assert_eq!(text.trim_start_matches("<s>"), "<turn>user:q<end>\n<turn>assistant:", "{row}");
    }
    for row in
        [json!({"prompt": "q", "completion": "a"}), json!({"prompt": "q", "chosen": "a", "rejected": "b"})]
    {
        assert_eq!(case.prompt_text(&prompt(&row).unwrap(), true).unwrap(), "<s>q", "{row}");
    }
}

#[test]
fn a_rows_own_system_message_and_tools_come_before_the_defaults() {
    let case = Case::with_config(json!({"chat_template": WITH_TOOLS}));
    let tools =
        read_tools(case.write("tools.json", "\u{feff}{\"tools\": [{\"name\": \"all\"}]}\r\n").as_ref());
    let tools = tools.unwrap();
    let text =
        |row| case.prompt_text(&prompt(&row).unwrap().with_defaults(Some("any"), &tools), true).unwrap();
    let question = "<turn>user:q<end><turn>assistant:";
    assert_eq!(text(json!({"prompt": "q"})), format!(r#"{{"name": "all"}}<turn>system:any<end>{question}"#));
    let own = json!({"prompt": "q", "system": "mine", "tools": [{"name": "own"}], "chat_template_kwargs": {"mood": "!"}});
    assert_eq!(text(own), format!(r#"{{"name": "own"}}!<turn>system:mine<end>{question}"#));
    let rendered = prompt(&json!({"prompt": question, "completion": "a"})).unwrap();
    let refusal = case.prompt_text(&rendered.with_defaults(Some("any"), &[]), false).unwrap_err();
    assert!(format!("{refusal:#}").contains("in the chat template already"));
    for bad in ["", "[1]", "{\"a\": 1}", "[{"] {
        let refusal = read_tools(case.write("bad.json", bad).as_ref()).unwrap_err();
        assert!(refusal.to_string().starts_with("cannot read the tools in"), "{bad}");
    }
}

#[test]
fn a_chat_is_shown_with_its_roles_and_calls() {
    let call = json!({"role": "assistant", "tool_calls": [{"name": "tide", "arguments": {"at": 1}}]});
    let row =
        json!({"messages": [{"role": "user", "content": "q"}, call, {"role": "tool", "content": "in"}]});
    assert_eq!(prompt(&row).unwrap().shown(), "user: q\nassistant: tide({\"at\": 1})\ntool: in");
}

#[test]
fn a_prompt_that_cannot_be_used_is_refused_with_its_line() {
    let case = Case::new();
    for (row, message) in [
        (json!({"topic": "q"}), "there is no field `prompt`"),
        (json!({"prompt": null}), "`prompt` is empty"),
        (json!({"messages": turns(&[("system", "s"), ("assistant", "a")])}), "no message to reply to"),
        (json!({"prompt": "q", "image": "a.png"}), "holds media"),
        (json!({"prompt": "q", "tools": [{"name": "tide"}]}), "the chat template leaves out the tool `tide`"),
    ] {
        let refusal = prompt(&row).and_then(|prompt| case.prompt_text(&prompt, false)).unwrap_err();
        let refusal = format!("{refusal:#}");
        assert!(refusal.starts_with("rows: line 1: ") && refusal.contains(message), "{refusal}");
    }
    for (name, content) in [("a.txt", " \r\n"), ("a.json", "[]"), ("a.csv", ""), ("a", "")] {
        let refusal = read_prompts(case.write(name, content).as_ref()).unwrap_err();
        assert!(refusal.to_string().contains("has no prompts"), "{name}: {refusal}");
    }
    for (name, remedy) in [("a.zip", "unpack it"), ("a.xlsx", "convert it"), ("a.gz", "convert it")] {
        assert!(
            read_prompts(case.write(name, "q").as_ref()).unwrap_err().to_string().contains(remedy),
            "{name}"
        );
    }
}

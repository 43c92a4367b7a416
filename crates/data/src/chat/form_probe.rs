//! Finds the form that a template renders, by trying small chats on it.
//!
//! Each probe uses the forms that earlier probes found to work. If two forms both work, rows keep their own, so
//! they get the same tokens as in TRL.

use serde_json::{Value, json};

use super::form::{Arguments, Content, Form, NoText, Reasoning, Role, Wrapping};
use super::message::{Chat, Message, new_message, set_reasoning};
use super::template::Template;

const QUESTION: &str = "ProbeQuestion";
const REPLY: &str = "ProbeReply";
const SYSTEM: &str = "ProbeSystem";
const THOUGHT: &str = "ProbeThought";
const RESULT: &str = "ProbeResult";
const TOOL: &str = "probe_tool";
const PARAMETER: &str = "probe_parameter";
const CALLED: &str = "probe_called";
const KEY: &str = "probe_key";
const VALUE: &str = "ProbeValue";

pub(super) fn find_form(template: &Template, source: &str) -> Form {
    let mut probe = Probe { template, working: Form::default(), needed: Form::default() };
    let (question, reply) = (new_message("user", QUESTION), new_message("assistant", REPLY));
    probe.content(Role::User, &chat([&question]), QUESTION);
    probe.content(Role::Assistant, &chat([&question, &reply]), REPLY);
    let instructed = |role| chat([&new_message(role, SYSTEM), &question, &reply]);
    probe.content(Role::System, &instructed("system"), SYSTEM);
    probe.needed.developer_as_system = probe.render(|_| {}, &instructed("developer"), &[SYSTEM]).is_none();
    probe.tools(&question, &reply);
    probe.calls(&question, &reply);
    probe.reasoning(&question, &reply, source.contains("think>"));
    probe.needed.tags_results = source.contains("<tool_response>");
    probe.needed
}

fn chat<const N: usize>(messages: [&Message; N]) -> Chat {
    Chat { messages: messages.map(Message::clone).into(), ..Chat::default() }
}

struct Probe<'a> {
    template: &'a Template,
    /// A message form that the template renders correctly. It includes every choice that has been probed.
    working: Form,
    /// The subset of those choices that the template requires.
    needed: Form,
}

impl Probe<'_> {
    /// Renders `chat` in the working form with one `change`. Returns the text if it holds all of `wanted` and
    /// no Python dict.
    fn render(&self, change: impl FnOnce(&mut Form), chat: &Chat, wanted: &[&str]) -> Option<String> {
        let (mut form, mut chat) = (self.working.clone(), chat.clone());
        change(&mut form);
        form.apply(&mut chat).ok()?;
        let text = self.template.render(&chat).ok()?.text;
        let is_garbled = [format!("'{KEY}'"), format!("\\\"{KEY}"), "'type': '".into()]
            .iter()
            .any(|sign| text.contains(sign));
        (wanted.iter().all(|piece| text.contains(piece)) && !is_garbled).then_some(text)
    }

    fn content(&mut self, role: Role, chat: &Chat, wanted: &str) {
        let index = role as usize;
        let render = |content| {
            self.render(|form| form.content[index] = Some(content), chat, &[wanted])
                .map(|text| without_spaces(&text))
        };
        let (text, parts) = (render(Content::Text), render(Content::Parts));
        let working = text.as_ref().map(|_| Content::Text).or(parts.as_ref().map(|_| Content::Parts));
        self.working.content[index] = working;
        self.needed.content[index] = working.filter(|_| text != parts);
        // A template that renders neither may be one for the user's own objects.
        self.needed.data_as_text[index] = working.is_some();
    }

    /// Tags are written into the content only for a template that knows them: any other model would print them.
    fn reasoning(&mut self, question: &Message, reply: &Message, knows_tags: bool) {
        let thinking = |mut message: Message| {
            set_reasoning(&mut message, THOUGHT.into());
            chat([question, &message])
        };
        let (replying, calling) = (thinking(reply.clone()), thinking(call()));
        let render = |place| self.render(|form| form.reasoning = Some(place), &replying, &[THOUGHT, REPLY]);
        let works = |&place: &Reasoning| render(place).is_some_and(|text| !text.contains(r#""thinking""#));
        // Some templates write only the reasoning that leads to a call.
        let beside_call = self.render(|_| {}, &calling, &[THOUGHT]).map(|_| Reasoning::Field);
        let place = [Reasoning::Field, Reasoning::Part].into_iter().find(works);
        let inline = Some(Reasoning::Inline).filter(|place| knows_tags && works(place));
        let written = |place| render(place).map(|text| without_spaces(&text));
        let extracts_reasoning = place.is_some_and(|place| written(place) != written(Reasoning::Inline));
        self.needed.extracts_reasoning = extracts_reasoning;
        self.needed.reasoning = place.or(beside_call).or(inline);
    }

    fn tools(&mut self, question: &Message, reply: &Message) {
        let chat = Chat { tools: tools(), ..chat([question, reply]) };
        let works =
            |wrapping| self.render(|form| form.tools = Some(wrapping), &chat, &[TOOL, PARAMETER]).is_some();
        let working: Vec<_> =
            [Wrapping::Wrapped, Wrapping::Bare].into_iter().filter(|&one| works(one)).collect();
        self.working.tools = working.first().copied();
        self.needed.tools = self.working.tools.filter(|_| working.len() == 1);
        let mut chat = chat;
        chat.tools[0].insert(KEY.into(), VALUE.into());
        self.needed.reads_parameters = self.render(|_| {}, &chat, &[VALUE]).is_none();
    }

    fn calls(&mut self, question: &Message, reply: &Message) {
        let tools = if self.working.tools.is_some() { tools() } else { Vec::new() };
        let call = call();
        let calling = Chat { tools: tools.clone(), ..chat([question, &call]) };
        self.call_form(&calling);

        let answered = |content: Value| {
            let mut result = new_message("tool", content);
            result.insert("name".into(), CALLED.into());
            Chat { tools: tools.clone(), ..chat([question, &call, &result, reply]) }
        };
        let with_text = answered(RESULT.into());
        // Some templates ask for ids only once there is a result.
        let works =
            |numbers| self.render(|form| form.numbers_calls = numbers, &with_text, &[RESULT]).is_some();
        self.working.numbers_calls |= !works(false) && works(true);
        self.needed.numbers_calls = self.working.numbers_calls;
        // Others read the content of a call only once it is no longer the last turn.
        let works =
            |no_text| self.render(|form| form.no_text = Some(no_text), &with_text, &[RESULT]).is_some();
        if !works(NoText::Absent) && works(NoText::Empty) {
            self.needed.no_text.get_or_insert(NoText::Empty);
        }
        self.content(Role::Tool, &with_text, RESULT);
        let takes = |data: Value| self.render(|_| {}, &answered(data), &[KEY, RESULT]).is_some();
        self.needed.data_as_text[Role::Tool as usize] &=
            !(takes(json!({KEY: RESULT})) && takes(json!([{KEY: RESULT}])));
    }

    fn call_form(&mut self, calling: &Chat) {
        const WANTED: [&str; 3] = [CALLED, KEY, VALUE];
        let mut forms = Vec::new();
        for numbers_calls in [false, true] {
            for no_text in [NoText::Empty, NoText::Absent, NoText::Null].map(Some) {
                for calls in [Wrapping::Wrapped, Wrapping::Bare].map(Some) {
                    for arguments in [Arguments::Object, Arguments::Text].map(Some) {
                        forms.push(Form { numbers_calls, no_text, calls, arguments, ..self.working.clone() });
                    }
                }
            }
        }
        let found = forms.into_iter().find_map(|form| {
            let text = self.render(|working| *working = form.clone(), calling, &WANTED)?;
            Some((form, text))
        });
        let Some((working, text)) = found else { return };
        self.working = working;
        self.needed.writes_calls = true;

        // Another choice is equally good if the renderings differ only in whitespace.
        let is_as_good = |change: &dyn Fn(&mut Form)| {
            self.render(change, calling, &WANTED)
                .is_some_and(|other| without_spaces(&other) == without_spaces(&text))
        };
        let Form { calls, arguments, no_text, .. } = self.working;
        let takes_calls =
            [Wrapping::Wrapped, Wrapping::Bare].iter().all(|&one| is_as_good(&|form| form.calls = Some(one)));
        let takes_arguments = [Arguments::Object, Arguments::Text]
            .iter()
            .all(|&one| is_as_good(&|form| form.arguments = Some(one)));
        let takes_no_text = [NoText::Empty, NoText::Absent]
            .iter()
            .all(|&one| self.render(|form| form.no_text = Some(one), calling, &WANTED).is_some());
        self.needed.calls = calls.filter(|_| !takes_calls);
        self.needed.arguments = arguments.filter(|_| !takes_arguments);
        self.needed.no_text = no_text.filter(|_| !takes_no_text);
    }
}

fn without_spaces(text: &str) -> String {
    text.split_whitespace().collect()
}

fn call() -> Message {
    let mut call = new_message("assistant", "");
    call.insert("tool_calls".into(), json!([{"name": CALLED, "arguments": {KEY: VALUE}}]));
    call
}

fn tools() -> Vec<serde_json::Map<String, Value>> {
    let parameter = json!({"type": "string", "description": "What to probe"});
    let parameters = json!({"type": "object", "properties": {PARAMETER: parameter}, "required": [PARAMETER]});
    let tool = json!({"name": TOOL, "description": "Probes", "parameters": parameters});
    tool.as_object().cloned().into_iter().collect()
}

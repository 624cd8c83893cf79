//! Collects a snapshot's call stacks, and finds the user's own line in each.

use std::collections::HashMap;

use super::pickle::{Pickle, Value};
use crate::trace::{Stack, Trace};

/// How much of a function's name is kept, and of the end of a file's path.
const MAX_NAME_BYTES: usize = 200;
const MAX_PATH_BYTES: usize = 300;
/// Paths inside PyTorch's package, by which a checkout of it is known too.
const IN_TORCH: [&str; 5] =
    ["torch/_", "torch/nn/", "torch/autograd/", "torch/cuda/", "torch/optim/"];
/// Parts of the paths of installed packages, of Python's own library, and of compilers' caches.
const INSTALLED: [&str; 6] = [
    "-packages/",
    "/lib/python3",
    "/lib64/python3",
    "/Lib/",
    "/torchinductor_",
    "/torch_compile_cache/",
];
/// How the files of frames in C and C++ end.
const NATIVE: [&str; 9] = ["??", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".tcc", ".S"];
/// What Python calls the code that was typed at a prompt or in a notebook.
const TYPED: [&str; 3] = ["<stdin>", "<ipython-input-", "<python-input-"];

/// Whose code a frame is, in the order of how much it tells the user.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Code {
    Own,
    Package,
    Torch,
    /// A hook through which PyTorch dispatches any call.
    Hook,
    /// A C++ node of the backward pass, which runs on a thread with no Python stack.
    Gradient,
    Operator,
    /// Any other C++, or a label from cupool.
    Native,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Frame {
    name: String,
    path: String,
    line: u64,
}

pub struct Stacks {
    frames: HashMap<Frame, u32>,
    stacks: HashMap<Vec<u32>, u32>,
    /// The frame or stack that each of the pickle's dicts or lists was, since entries share them.
    seen_frames: HashMap<u32, u32>,
    seen_stacks: HashMap<u32, u32>,
    host_bytes: usize,
}

impl Stacks {
    pub fn new() -> Self {
        let none = Frame { name: String::new(), path: String::new(), line: 0 };
        Self {
            frames: HashMap::from([(none, 0)]),
            stacks: HashMap::from([(Vec::new(), 0)]),
            seen_frames: HashMap::new(),
            seen_stacks: HashMap::new(),
            host_bytes: 0,
        }
    }

    /// Roughly what it takes of the host's memory.
    pub fn host_bytes(&self) -> usize {
        self.host_bytes
    }

    /// The number of the stack in an entry's or a block's `frames`.
    pub fn of(&mut self, pickle: &Pickle, entry: Value) -> u32 {
        let Some(list @ Value::List(index)) = pickle.get(entry, "frames") else { return 0 };
        if let Some(&stack) = self.seen_stacks.get(&index) {
            return stack;
        }
        let frames = pickle.list(list).unwrap_or_default().iter();
        let frames: Vec<_> = frames.filter_map(|&frame| self.frame(pickle, frame)).collect();
        let next = self.stacks.len() as u32;
        let stack = *self.stacks.entry(frames).or_insert_with_key(|frames| {
            self.host_bytes += 64 + 8 * frames.len();
            next
        });
        self.seen_stacks.insert(index, stack);
        stack
    }

    fn frame(&mut self, pickle: &Pickle, dict: Value) -> Option<u32> {
        let Value::Dict(index) = dict else { return None };
        if let Some(&frame) = self.seen_frames.get(&index) {
            return Some(frame);
        }
        let (name, path) = (pickle.text_of(dict, "name")?, pickle.text_of(dict, "filename"));
        let path = path.map_or(&[][..], |path| &path[path.len().saturating_sub(MAX_PATH_BYTES)..]);
        let frame = Frame {
            name: String::from_utf8_lossy(&name[..name.len().min(MAX_NAME_BYTES)]).into(),
            path: String::from_utf8_lossy(path).replace('\\', "/"),
            line: pickle.integer_of(dict, "line").unwrap_or(0),
        };
        let next = self.frames.len() as u32;
        let frame = *self.frames.entry(frame).or_insert_with_key(|frame| {
            self.host_bytes += 128 + 2 * (frame.name.len() + frame.path.len());
            next
        });
        self.seen_frames.insert(index, frame);
        Some(frame)
    }

    pub fn finish(self, trace: &mut Trace) {
        let frames = in_order(self.frames);
        let packages = frames.iter().find_map(Frame::folder_of_torch);
        let codes: Vec<_> = frames.iter().map(|frame| frame.code(packages)).collect();
        let code = |frame: &u32| codes[*frame as usize];
        let stack = |mut frames: Vec<u32>| {
            let holder = frames.iter().copied().min_by_key(code).unwrap_or(0);
            // Beside Python's frames, the dozens in C++ would only hide them.
            if code(&holder) < Code::Gradient {
                frames.retain(|frame| code(frame) < Code::Gradient);
            } else {
                // The innermost are those of the allocator, and of the code that gathers stacks.
                frames.drain(..frames.iter().position(|it| code(it) < Code::Native).unwrap_or(0));
            }
            Stack { holder, frames }
        };
        trace.stacks = in_order(self.stacks).into_iter().map(stack).collect();
        trace.frames = frames.iter().map(Frame::title).collect();
    }
}

fn in_order<T>(numbered: HashMap<T, u32>) -> Vec<T> {
    let mut items: Vec<_> = numbered.into_iter().collect();
    items.sort_unstable_by_key(|&(_, number)| number);
    items.into_iter().map(|(item, _)| item).collect()
}

impl Frame {
    /// The folder that holds PyTorch's package, if this frame is known to be in it.
    fn folder_of_torch(&self) -> Option<&str> {
        let folders = IN_TORCH.iter().filter_map(|part| Some(&self.path[..self.path.rfind(part)?]));
        folders.filter(|folder| folder.is_empty() || folder.ends_with('/')).max()
    }

    /// `packages` is the folder that holds PyTorch. It is empty where the paths were shortened
    /// before the snapshot was shared, and then all that is in a folder is taken for a package.
    fn code(&self, packages: Option<&str>) -> Code {
        let Self { name, path, line } = self;
        let inside = packages.and_then(|folder| path.strip_prefix(folder));
        let is_shortened =
            packages == Some("") && !path.starts_with(['/', '.']) && path.contains('/');
        let is_generated = path.starts_with('<') && !TYPED.iter().any(|it| path.starts_with(it));
        let is_command = path.contains("/bin/") && !path.ends_with(".py");
        let may_be_script =
            *line > 0 && !name.contains("::") && !NATIVE.iter().any(|it| path.ends_with(it));
        if !(path.ends_with(".py") || path.starts_with('<') || may_be_script) {
            match name {
                _ if name.contains("Backward") => Code::Gradient,
                _ if name.starts_with("at::") => Code::Operator,
                _ => Code::Native,
            }
        } else if name == "__torch_function__" || name == "__torch_dispatch__" {
            Code::Hook
        } else if inside.is_some_and(|path| path.starts_with("torch/")) {
            Code::Torch
        } else if is_shortened
            || is_generated
            || is_command
            || INSTALLED.iter().any(|it| path.contains(it))
        {
            Code::Package
        } else {
            Code::Own
        }
    }

    fn title(&self) -> String {
        let Self { name, path, line } = self;
        // A label from cupool has no file, and is the user's text.
        if path.is_empty() {
            return name.clone();
        }
        // The parameters of a function in C++ take several lines, and tell little.
        let name = name.replace("(anonymous namespace)::", "");
        let name = name.split_once('(').map_or(&name[..], |(function, _)| function);
        match path.rsplit_once("-packages/").map_or(&path[..], |(_, file)| file) {
            file if file == "??" || (*line == 0 && name.contains("::")) => name.into(),
            file => format!("{name} ({file}:{line})"),
        }
    }
}

use recorder_common::interpreter::Memory;
use recorder_common::kernel::Architecture;
use recorder_common::labels::path::{Failure, Path, Thread};

use super::arguments::{Arguments, parse_operand};
use super::*;
use crate::format::tracing::Tracepoint;

/// Each register holds 0x100 times its index, and each byte of memory the low byte of its address.
/// The word at 0 cannot be read, and the one at 0x1000 is 0.
struct Fake;

impl Memory for Fake {
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        (address..)
            .zip(into)
            .for_each(|(at, byte)| *byte = if address == 0x1000 { 0 } else { at as u8 });
        address != 0
    }
}

impl Thread for Fake {
    fn architecture(&self) -> Architecture {
        Architecture::NATIVE
    }

    fn register(&self, index: u8) -> Option<u64> {
        Some(0x100 * u64::from(index))
    }

    fn thread_pointer(&self) -> u64 {
        0
    }

    fn record(&self) -> u64 {
        0
    }

    /// The fields of the tracepoint below.
    fn kernel_word(&self, address: u64) -> Option<u64> {
        Some(if address == 8 { 0xaaaa_aaaa_ffff_fffe } else { 0x1000 })
    }
}

fn follow(path: &Path) -> Result<u64, Failure> {
    let mut value = 0;
    path.begin(&Fake, 0, &mut value)?;
    path.follow(&Fake, &mut value, false).map(|()| value)
}

fn compiled(expression: &str) -> Result<Path, String> {
    let text = "name: t\nID: 1\nformat:\n\
        \tfield:int common_pid;\toffset:4;\tsize:4;\tsigned:1;\n\
        \tfield:int number;\toffset:8;\tsize:4;\tsigned:1;\n\
        \tfield:const char * pointer;\toffset:16;\tsize:8;\tsigned:0;\n\
        \tfield:char comm[16];\toffset:24;\tsize:16;\tsigned:0;\n";
    let tracepoint = Tracepoint::parse("s", text.as_bytes(), false).unwrap();
    let label: Label = format!("x={expression}").parse()?;
    let recipe = Arguments::Tracepoint(&tracepoint).compile(&label.form.unwrap());
    recipe.map(|recipe| recipe.value).map_err(|error| error.to_string())
}

#[test]
fn an_expression_gives_what_it_would_in_c_except_that_offsets_are_bytes() {
    for (expression, value) in [
        ("arg0", Ok(-2i64 as u64)),
        ("u32(arg0)", Ok(0xffff_fffe)),
        ("u8(arg0)", Ok(0xfe)),
        ("i64(arg0)", Ok(-2i64 as u64)),
        ("hex(arg0)", Ok(0xffff_fffe)),
        ("arg1 + 0x10 - 1", Ok(0x100f)),
        ("*(arg1+1)", Ok(0x0807_0605_0403_0201)),
        ("arg1[-1]", Ok(0xfffe_fdfc_fbfa_f9f8)),
        ("i16( *(arg1 + 0x80) )", Ok(0xffff_ffff_ffff_8180)),
        ("u8(*(&arg1[2] + 3))", Ok(0x13)),
        ("*arg1", Ok(0)),
        ("*(*arg1 + 8)", Err(Failure::Null)),
        ("*(arg1 - 0x1000)", Err(Failure::Unreadable)),
    ] {
        assert_eq!(follow(&compiled(expression).unwrap()), value, "{expression}");
    }
}

#[test]
fn a_mistake_gets_its_cause_and_a_remedy() {
    let deep = format!("{}arg0{}", "(".repeat(100), ")".repeat(100));
    for (expression, message) in [
        ("", "expected a variable"),
        ("arg1->", "expected a member's name at the end"),
        ("arg1 + x", "expected a number before `x`"),
        ("str(arg1", "expected `)`"),
        ("arg1 arg0", "expected the end"),
        ("string(arg1)", "did you mean str()"),
        ("u8(str(arg1))", "around the whole expression"),
        ("5", "it is a constant"),
        ("object", "write only `object`"),
        ("str($arg1)", "without `$`"),
        ("str(arg1, length)", "mixes a variable with an argument"),
        ("arg3", "has 3 arguments"),
        ("*(&arg0 + 4096)", "is in the kernel"),
        ("str(arg2 + 4096)", "is in the kernel"),
        ("arg2[512]", "is in the kernel"),
        ("*arg0", "32 bits is no pointer"),
        ("arg1->name", "needs debug information"),
        ("********arg1", "more than 8 times"),
        (&deep, "at most 64 operators"),
    ] {
        let error = compiled(expression).unwrap_err();
        assert!(error.contains(message), "{expression}: {error}");
    }
    for (text, message) in
        [("objects", "did you mean `object`"), ("a-b=c", "rename it"), ("comm=c", "another name")]
    {
        let error = text.parse::<Label>().unwrap_err();
        assert!(error.contains(message), "{text}: {error}");
    }
}

#[test]
fn the_operands_of_usdt_probes_are_understood() {
    use Architecture::*;
    for (architecture, text, is_place, value) in [
        (X86_64, "8@%rdi", false, 0xe00),
        (X86_64, "-4@%r8d", false, 0x900),
        (X86_64, "1@%al", false, 0),
        (X86_64, "2@%si", false, 0xd00),
        (X86_64, "-4@$-7", false, -7i64 as u64),
        (X86_64, "8@-16(%rbp)", true, 0x3f0),
        (X86_64, "8@8(%rax,%rbx,4)", true, 0xa00 + 4 * 0x500 + 8),
        (X86_64, "4@8+counter(%rip)", true, 0x1000 + 0x70 + 8),
        (Aarch64, "8@x3", false, 0x300),
        (Aarch64, "-4@12", false, 12),
        (Aarch64, "8@[sp,24]", true, 0x1f00 + 24),
        (Aarch64, "4@[x1]", true, 0x100),
    ] {
        let operand = parse_operand(architecture, text, |_| Some(0x70)).expect(text);
        assert_eq!((operand.is_place, follow(&operand.path)), (is_place, Ok(value)), "{text}");
    }
    for text in ["8f@%xmm0", "8@%ah", "16@%rax", "8@%fs:8", "8@table(,%rax,8)", "8@"] {
        assert!(parse_operand(X86_64, text, |_| None).is_none(), "{text}");
    }
}

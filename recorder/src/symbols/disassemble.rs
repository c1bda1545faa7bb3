//! Disassembles x86 (in AT&T syntax) and aarch64 machine code.

use iced_x86::{DecoderOptions, Formatter, GasFormatter};
use object::elf;
use yaxpeax_arch::{Decoder, U8Reader};
use yaxpeax_arm::armv8::a64::{InstDecoder, Opcode, Operand};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Instruction {
    pub len: usize,
    pub text: String,
    /// Where a direct jump or call goes.
    pub target: Option<u64>,
}

pub enum Disassembler {
    X86 { bits: u32, formatter: Box<GasFormatter> },
    Aarch64(InstDecoder),
}

impl Disassembler {
    /// `machine` is an ELF `e_machine` value. `None` if that architecture is not supported.
    pub fn new(machine: u16) -> Option<Self> {
        let x86 = |bits| {
            let mut formatter = Box::new(GasFormatter::new());
            let options = formatter.options_mut();
            options.set_first_operand_char_index(7);
            options.set_uppercase_hex(false);
            options.set_small_hex_numbers_in_decimal(false);
            options.set_branch_leading_zeros(false);
            options.set_rip_relative_addresses(true);
            Some(Self::X86 { bits, formatter })
        };
        match machine {
            elf::EM_X86_64 => x86(64),
            elf::EM_386 => x86(32),
            elf::EM_AARCH64 => Some(Self::Aarch64(InstDecoder::default())),
            _ => None,
        }
    }

    /// Decodes the first instruction of `code`, which must not be empty. Bytes that cannot be
    /// decoded are shown as data.
    pub fn decode(&mut self, code: &[u8], address: u64) -> Instruction {
        let byte =
            || Instruction { len: 1, text: format!(".byte  {:#04x}", code[0]), target: None };
        match self {
            Self::X86 { bits, formatter } => {
                let decoded = iced_x86::Decoder::with_ip(
                    *bits,
                    &code[..code.len().min(15)],
                    address,
                    DecoderOptions::NONE,
                )
                .decode();
                if decoded.is_invalid() {
                    return byte();
                }
                let mut text = String::new();
                formatter.format(&decoded, &mut text);
                Instruction {
                    len: decoded.len(),
                    text,
                    target: Some(decoded.near_branch_target()).filter(|&target| target != 0),
                }
            }
            Self::Aarch64(decoder) => {
                code.first_chunk().map_or_else(byte, |word| aarch64(decoder, word, address))
            }
        }
    }
}

fn aarch64(decoder: &InstDecoder, word: &[u8; 4], address: u64) -> Instruction {
    let Ok(decoded) = decoder.decode(&mut U8Reader::new(word)) else {
        return Instruction {
            len: 4,
            text: format!(".inst  {:#010x}", u32::from_le_bytes(*word)),
            target: None,
        };
    };
    let base = if decoded.opcode == Opcode::ADRP { address & !0xfff } else { address };
    let target = decoded.operands.iter().find_map(|operand| match operand {
        Operand::PCOffset(offset) => Some(base.wrapping_add_signed(*offset)),
        _ => None,
    });
    let text = decoded.to_string();
    let text = match (target, text.split_once('$')) {
        (Some(target), Some((front, _))) => format!("{front}{target:#x}"),
        _ => text,
    };
    let target = if decoded.opcode == Opcode::ADRP { None } else { target };
    Instruction { len: 4, text, target }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(machine: u16, code: &[u8]) -> (usize, String, Option<u64>) {
        let Instruction { len, text, target } =
            Disassembler::new(machine).unwrap().decode(code, 0x1000);
        (len, text, target)
    }

    #[test]
    fn both_architectures_give_absolute_targets() {
        assert_eq!(
            decode(elf::EM_X86_64, &[0x48, 0x89, 0xe5, 0x90]),
            (3, "mov    %rsp,%rbp".into(), None)
        );
        assert_eq!(
            decode(elf::EM_X86_64, &[0xeb, 0x10]),
            (2, "jmp    0x1012".into(), Some(0x1012))
        );
        assert_eq!(decode(elf::EM_X86_64, &[0x48]).1, ".byte  0x48");
        assert_eq!(
            decode(elf::EM_AARCH64, &0x9400_0004u32.to_le_bytes()),
            (4, "bl 0x1010".into(), Some(0x1010))
        );
    }
}

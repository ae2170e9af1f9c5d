//! Runs all instructions of a group on one tile: loads the inputs into registers, applies each
//! routine, and stores the last result.

use bytemuck::cast_slice_mut;
use whaam_kernels::Isa;

use super::convert::{self, OutputBuffer};
use super::routine::MAX_ARGUMENTS;
use super::{Argument, Location, REGISTER_BYTES, TiledGroup, register_element_size};

/// Some consecutive rows of a group, with the memory of one run.
pub(super) struct Tile<'a> {
    pub group: &'a TiledGroup,
    pub first_row: usize,
    pub row_count: usize,
    /// If not, the registers still hold what the tile before it left there.
    pub is_first_of_task: bool,
    /// Each input's buffer, unless that is the output's.
    pub input_buffers: &'a [Option<&'a [u8]>],
    pub output_buffer: &'a OutputBuffer<'a>,
}

/// All registers but the one that an instruction writes.
struct OtherRegisters<'a> {
    written: usize,
    below: &'a [u8],
    above: &'a [u8],
}

impl<'a> OtherRegisters<'a> {
    /// Splits `registers` into the register `written` and all others.
    fn split(registers: &'a mut [u8], written: usize) -> (&'a mut [u8], Self) {
        let (below, rest) = registers.split_at_mut(written * REGISTER_BYTES);
        let (register, above) = rest.split_at_mut(REGISTER_BYTES);
        (register, Self { written, below, above })
    }

    /// The bytes from the start of `register` on.
    fn get(&self, register: usize) -> &'a [u8] {
        if register < self.written {
            &self.below[register * REGISTER_BYTES..]
        } else {
            &self.above[(register - self.written - 1) * REGISTER_BYTES..]
        }
    }
}

impl<'a> Tile<'a> {
    /// Computes this tile's rows of the output. `registers` is the thread's scratch memory.
    ///
    /// # Safety
    ///
    /// No other tile that has any of these rows may run meanwhile.
    pub unsafe fn run(&self, isa: Isa, registers: &mut [u8]) {
        // SAFETY: the caller's promise is the same.
        unsafe { self.load_inputs(registers) };

        let TiledGroup { instructions, output, .. } = self.group;
        let first_element = self.first_row * output.width;
        for (position, instruction) in instructions.iter().enumerate() {
            let (register, others) = OtherRegisters::split(registers, instruction.register);
            let result = &mut register[..self.row_count * instruction.row_bytes];
            let mut arguments: [&[u8]; MAX_ARGUMENTS] = Default::default();
            for (bytes, &argument) in arguments.iter_mut().zip(&instruction.arguments) {
                *bytes = self.argument_bytes(argument, &others);
            }

            let is_last = position + 1 == instructions.len();
            if !is_last {
                instruction.routine.apply(isa, arguments, result);
                continue;
            }
            // The last result is the output. Contiguous floats need no register on their way there.
            match self.output_buffer {
                OutputBuffer::F32(buffer) if output.direct_start.is_some() => {
                    let start = output.direct_start.unwrap_or(0) + first_element;
                    let len = self.row_count * output.width;
                    // SAFETY: these are this tile's elements, and no argument is read from the output.
                    let in_output = unsafe { buffer.part(start, len) };
                    instruction.routine.apply(isa, arguments, cast_slice_mut(in_output));
                }
                _ => {
                    instruction.routine.apply(isa, arguments, result);
                    // SAFETY: `TiledGroup::new` has checked that the result is as long as this tile's
                    // rows of the output, and that those share no memory with other rows.
                    unsafe { self.output_buffer.store(&output.walk, first_element, result) };
                }
            }
        }
    }

    /// Fills the registers of the inputs that cannot be read where they lie.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run).
    unsafe fn load_inputs(&self, registers: &mut [u8]) {
        for (position, input) in self.group.inputs.iter().enumerate() {
            if input.direct_start.is_some() {
                continue;
            }
            // An input that is the same everywhere stays in its register for the whole task.
            if !self.is_first_of_task && input.walk.is_constant() {
                continue;
            }
            let len = self.row_count * input.row_bytes();
            let register = &mut registers[position * REGISTER_BYTES..][..len];
            let first_element = self.first_row * input.width;
            match self.input_buffers[position] {
                Some(buffer) => convert::load(input, buffer, first_element, register),
                // SAFETY: this input is the very same view as the output, so these are this tile's
                // elements of that.
                None => unsafe { self.output_buffer.load(&input.walk, first_element, register) },
            }
        }
    }

    /// This tile's rows of `argument`.
    fn argument_bytes<'r>(&self, argument: Argument, registers: &OtherRegisters<'r>) -> &'r [u8]
    where
        'a: 'r,
    {
        let from_start = match argument.location {
            Location::Register(register) => registers.get(register),
            Location::Input(position) => {
                // Such an input has both a start and a buffer.
                let input = &self.group.inputs[position];
                let buffer = self.input_buffers[position].unwrap_or_default();
                let start = input.direct_start.unwrap_or(0) * register_element_size(input.dtype);
                &buffer[start + self.first_row * argument.row_bytes..]
            }
        };
        &from_start[..self.row_count * argument.row_bytes]
    }
}

-- Blocks. A block has a key of its own, which holds its end. A limiter's flag has the same layout
-- and lasts as long as its latest block, so a caller that finds no flag need not name block keys.

local HOLDS, STARTED = 4, 5

-- The time until a block or a flag ends, or nil if the stored value is not ours.
local function block_left(slot)
  local value = values[slot]
  if not value then return 0 end
  if #value ~= 9 then return nil end
  local version, ends = unpack_from('<Bd', value)
  return version == VERSION and max(ends - now, 0) or nil
end

local extend_block = has_blocks == 1 and function(slot, span)
  if span > (block_left(slot) or span) then
    values[slot], recoveries[slot] = pack('<Bd', VERSION, now + span), span
  end
end

-- A reply starts with a notice if the call met a block.
local noticed = has_blocks == 1 and function(notice, span, reply)
  return span > 0 and pack('<Bd', notice, span) .. reply or reply
end

-- Wraps `run`. `is_final` is false in the pass that only asks whether all of a call's limits fit.
local run_guarded = has_blocks == 1 and function(slot, number, may_charge, is_final)
  local span = block_span
  if action == BLOCK then
    extend_block(slot, span)
    local lasts = block_left(slot)
    return noticed(HOLDS, lasts or 0, bare(lasts and ALLOWED or UNREADABLE)), ALLOWED
  end
  local lasts = 0
  if block_offset ~= 0 then lasts = block_left(slot + block_offset) end
  if not lasts then return bare(UNREADABLE), UNREADABLE end

  local bars = (held == 1 or lasts > 0) and least > 0 and action ~= CHARGE
  local decide = source_offset ~= 0 and run_with_source or run
  local reply, outcome = decide(slot, number, may_charge and not bars)
  if is_final and outcome == LIMITED and not bars and span > 0 then
    extend_block(slot + block_offset, span)
    if flag_slot > 0 then extend_block(flag_slot, span) end
    return noticed(STARTED, span, reply), outcome
  end
  return noticed(HOLDS, lasts, reply), bars and LIMITED or outcome
end

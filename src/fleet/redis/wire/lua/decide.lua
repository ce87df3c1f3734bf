-- Reading a record from ARGV[1], and running it on one key. `call.rs` writes the records, and
-- `reply.rs` reads the replies.

local records = ARGV[1]
-- A gauge is made when a call first needs it.
local makers =
  { bucket_gauge, bucket_gauge, window_gauge, window_gauge, counter_gauge, log_gauge, window_gauge }
local gauges, keepers, kind_in_use = {}, {}, nil
local load, spent, wait, recovery, add, refund, credit
-- `shapes.lua` sets it.
local shape_list

-- The outcome, the cost to charge, and the time until a retry can pass or a reservation may go. A
-- reservation starts `lead` before the debt ends. For `WAIT`, `most` is the longest delay.
local function grant(action, kind, capacity, least, most, lead)
  if action == CHARGE or least == 0 then return ALLOWED, least, 0 end
  if action >= RESERVE and kind <= PACED then
    if kind == PACED and action == RESERVE then
      if least > capacity then return IMPOSSIBLE, 0, 0 end
      local retry = wait(least - lead)
      if retry > 0 then return LIMITED, 0, retry end
    end
    local delay = wait((kind == PACED and capacity or least) - lead)
    if delay >= HORIZON or wait(least + capacity - FULL + 1) > 0 then return IMPOSSIBLE, 0, 0 end
    if action == WAIT and delay > most then return LIMITED, 0, delay end
    return ALLOWED, least, delay
  end
  if least > capacity then return IMPOSSIBLE, 0, 0 end
  local retry = kind == PACED and recovery() or wait(least)
  if retry > 0 then return LIMITED, 0, retry end
  return ALLOWED, least < most and action == TAKE and min(capacity - spent(), most) or least, 0
end

-- The record in hand.
local size, repeats, first_slot, stride, block_offset, turns_offset, shapes_offset, source_offset
local flag_slot, action, kind, wants_token, held, keeps_source, least, most, capacity, period, rate
local block_span, payload_offset, rate_changes, calls_offset

-- The end of the calendar window that holds `now`, among the three that the caller sent.
local read_edges = has_windows == 1 and function()
  local first, second, third, fourth
  first, second, third, fourth, offset = unpack_from('<dddd', records, offset)
  if now < first or now >= fourth then return nil end
  return now < second and second or now < third and third or fourth
end

local function read_record()
  local changes
  size, repeats, first_slot, stride, block_offset, turns_offset, shapes_offset, source_offset,
    flag_slot, action, kind, wants_token, held, keeps_source, changes, least, most, capacity,
    period, rate, block_span, payload_offset =
    unpack_from('<BBHBhhhhHBBBBBBdddddd', records, offset)
  local has_payload = action == REFUND or action == CANCEL or action == LIST_BLOCK
  offset = has_payload and payload_offset + 56 or payload_offset
  if action >= BLOCK then return end
  -- One field of the record names a bucket's turns, or a from-first window's calls.
  calls_offset = 0
  if kind == FROM_FIRST then calls_offset, turns_offset = turns_offset, 0 end
  if kind == CALENDAR then rate = read_edges() end
  rate_changes = changes > 0 and { unpack_from('<' .. ('ddddd'):rep(changes), records, offset) }
  offset = offset + 40 * changes
  if kind ~= kind_in_use then
    gauges[kind] = gauges[kind] or makers[kind]()
    kind_in_use, load, spent, wait, recovery, add, refund, credit = kind, unpack(gauges[kind])
  end
end

local open_turns = has_turns == 1 and function(slot)
  keepers[kind] = keepers[kind] or turn_keeper(gauges[kind])
  keepers[kind].open(slot + turns_offset, kind == PACED, capacity)
  return keepers[kind]
end

local give_back = has_refunds == 1 and function(turns)
  if action == CREDIT then
    (turns and turns.credit or credit)(least)
  else
    local take_back = turns and turns.refund or refund
    take_back(least, most, action == CANCEL, unpack_from('<ddddddd', records, payload_offset))
  end
end

-- Runs the record on one key, as the batch's `number`th. Returns the reply and the outcome.
local function run(slot, number, may_charge)
  if recoveries[slot] == 0 then
    -- This batch leaves it equal to a new key.
    values[slot] = false
  elseif not values[slot] and kind ~= LOG and holds_another_type(slot) then
    return bare(UNREADABLE), UNREADABLE
  end
  if not rate then return bare(WRONG_DATE, now), WRONG_DATE end
  if not load(slot, kind, capacity, period, rate, rate_changes) then
    return bare(UNREADABLE), UNREADABLE
  end
  if calls_offset ~= 0 then gauges[kind].load_calls(slot + calls_offset, wants_token == 1) end
  local turns = turns_offset ~= 0 and values[slot + turns_offset] and open_turns(slot)
  local outcome, cost, span, token = ALLOWED, 0, 0, nil
  if action < REFUND then
    local lead = turns and turns.lead(least) or 0
    -- A bucket takes a faster rate from any call, and a slower one only with a charge.
    local convert = kind <= PACED and action ~= PEEK and gauges[kind].convert
    local is_slower = convert and convert(false)
    outcome, cost, span = grant(action, kind, capacity, least, most, lead)
    if is_slower and cost > 0 and may_charge then
      -- A debt that only the faster rate allowed is paid at that rate.
      if action == WAIT and span > 0 then
        outcome, cost = LIMITED, 0
      elseif action ~= CHARGE or spent() <= capacity then
        convert(true)
        if span > 0 then outcome, cost, span = grant(action, kind, capacity, least, most, lead) end
      end
    end
  elseif action == SETTLE then
    cost = least
  elseif action <= CREDIT then
    give_back(turns)
  end
  if cost == 0 or action == PEEK or not may_charge then
    cost = 0
  elseif wants_token == 1 or turns_offset ~= 0 then
    turns = turns or turns_offset ~= 0 and span > 0 and open_turns(slot)
    token = pack('<ddddddd', (turns and turns.reserve or add)(cost, random + number, span > 0))
  else
    add(cost, random + number)
  end
  if turns then turns.close() end
  local used = spent()
  if shapes_offset ~= 0 and used > 0 then shape_list.note(slot, recovery()) end
  local reply = pack('<BBddddd', outcome, token and 1 or 0, cost, used, span,
    cost > 0 and kind <= COUNTER and recoveries[slot] or recovery(),
    used > 0 and wait(used < capacity and capacity - used + 1 or 1) or 0)
  return token and reply .. token or reply, outcome
end

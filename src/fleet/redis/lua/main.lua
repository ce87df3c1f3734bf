-- Runs a batch of calls in order. Each key has one record in ARGV[2] and one in the reply;
-- `script.rs` writes and reads them.

local TAKE, PEEK, CHARGE, RESERVE, REFUND, CANCEL, RESET = 1, 2, 3, 4, 5, 6, 7
local ALLOWED, LIMITED, IMPOSSIBLE, UNREADABLE = 0, 1, 2, 3

local records, replies = ARGV[2], { pack('<d', server_time) }
-- A gauge is made when a call first needs it.
local makers = { bucket_gauge, bucket_gauge, window_gauge, window_gauge, counter_gauge, log_gauge }
local gauges, kind_in_use = {}, nil
local load, remaining, wait, recovery, add, refund

-- The outcome, the cost to charge, the time until a retry can pass, and a reservation's delay.
local function grant(action, kind, capacity, least, most)
  if action == CHARGE or least == 0 then return ALLOWED, least, 0, 0 end
  if action == RESERVE and kind == BUCKET then
    local delay = wait(least)
    if delay >= HORIZON or wait(least + capacity - FULL + 1) > 0 then return IMPOSSIBLE, 0, 0, 0 end
    return ALLOWED, least, 0, delay
  end
  if least > capacity then return IMPOSSIBLE, 0, 0, 0 end
  local queues = action == RESERVE and kind == PACED
  local retry = (kind == PACED and not queues) and recovery() or wait(least)
  if retry > 0 then return LIMITED, 0, retry, 0 end
  return ALLOWED, least < most and min(remaining(), most) or least, 0, queues and recovery() or 0
end

-- Runs the record at `offset`. Returns the next one's offset, the outcome and the reply.
local function run(index, offset, may_charge)
  local _, action, kind, wants_stub, least, most, capacity, period, rate, age
  _, action, kind, wants_stub, least, most, capacity, period, rate, age, offset =
    unpack_from('<I4BBBdddddd', records, offset)
  if kind ~= kind_in_use then
    gauges[kind] = gauges[kind] or makers[kind]()
    kind_in_use, load, remaining, wait, recovery, add, refund = kind, unpack(gauges[kind])
  end
  local key = KEYS[index]
  if action == RESET then
    call('DEL', key)
    values[key] = false
  end
  local is_readable = load(key, kind, capacity, period, rate, age)
  if action == REFUND or action == CANCEL then
    if is_readable then
      refund(least, most, action == CANCEL, unpack_from('<ddddddd', records, offset))
    end
    offset, least = offset + 56, 0
  end
  if not is_readable then
    return offset, UNREADABLE, pack('<BBdddddd', UNREADABLE, 0, 0, 0, 0, 0, 0, 0)
  end

  local outcome, cost, retry, delay = grant(action, kind, capacity, least, most)
  local stub
  if cost == 0 or action == PEEK or not may_charge then
    cost = 0
  elseif wants_stub == 1 then
    stub = pack('<ddddddd', add(cost, first_life + index))
  else
    add(cost, first_life + index)
  end
  local room = remaining()
  local reply = pack('<BBdddddd', outcome, stub and 1 or 0, cost, room, retry, recovery(),
    room < capacity and wait(room + 1) or 0, delay)
  return offset, outcome, stub and reply .. stub or reply
end

local index, offset, count = 1, 1, #KEYS
while index <= count do
  -- The limits of one call are charged together or not at all.
  local last, all_fit = index + unpack_from('<I4', records, offset) - 1, true
  if last > index then
    local trial, outcome = offset, nil
    for member = index, last do
      trial, outcome = run(member, trial, false)
      all_fit = all_fit and outcome == ALLOWED
    end
  end
  for member = index, last do
    local _
    offset, _, replies[member + 1] = run(member, offset, all_fit)
  end
  index = last + 1
end

-- A server that is out of memory fails a script at its first write or not at all.
for _, key in ipairs(changed) do
  if values[key] then
    call('SET', key, values[key], 'PX', millis_to_keep(recoveries[key]))
  else
    call('DEL', key)
  end
end
return table.concat(replies)

-- Runs a batch of calls in order, and then stores what they changed.

local replies = { pack('<d', server_time) }

local function ask_for_block_key()
  return bare(FLAGGED, block_left(flag_slot) or 1), FLAGGED
end

local run_heartbeat = make_heartbeat and make_heartbeat()

-- An action on a key that holds no count.
local function run_uncounted(slot)
  if action >= LIST_BLOCK then return run_heartbeat(slot) end
  if action == READ_SHAPES then return shape_list.read(slot) end
  delete(slot)
  return bare(ALLOWED)
end

-- Reads the next record, and returns what decides it.
local function next_decider()
  read_record()
  if action > BLOCK then return run_uncounted end
  if block_offset ~= 0 or held == 1 or action == BLOCK then return run_guarded end
  if values[flag_slot] and block_left(flag_slot) ~= 0 then return ask_for_block_key end
  return source_offset ~= 0 and run_with_source or run
end

local number, length = 1, #records
while offset <= length do
  local start, all_fit = offset, true
  local decide = next_decider()
  local members = size
  -- The limits of one call are charged together or not at all.
  if members > 1 then
    for member = 1, members do
      if member > 1 then decide = next_decider() end
      local _, outcome = decide(first_slot, number, false, false)
      all_fit = all_fit and outcome == ALLOWED
    end
    offset = start
    decide = next_decider()
  end
  for member = 1, members do
    if member > 1 then decide = next_decider() end
    for turn = 0, repeats do
      number = number + 1
      replies[number] = decide(first_slot + turn * stride, number, all_fit, true)
    end
  end
end

-- A server that is out of memory fails a script at its first write or not at all.
local last_span, millis
for slot = 1, key_count do
  local span = recoveries[slot]
  if span == 0 then
    call('DEL', KEYS[slot])
  elseif span then
    if span ~= last_span then last_span, millis = span, millis_to_keep(span) end
    call('SET', KEYS[slot], values[slot], 'PX', millis)
  end
end
return table.concat(replies)

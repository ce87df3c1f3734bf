-- The first of the files that together make one script. `source.rs` writes the numbers that have
-- top-level names in capitals into the text.
--
-- Lua's numbers are doubles, so each one here is a whole number below 2^53. Times are
-- microseconds since the Unix epoch.
--
-- Each algorithm is a gauge: `load` reads one key, and the other functions speak of that key.
--   load(slot, kind, capacity, period, rate)       false if the stored value is not ours
--   spent()                                        the cost that counts, rounded up
--   wait(cost)                                     the time until `cost` more is within capacity
--   recovery()                                     the time until the key equals a new one
--   add(cost, fresh)                          charges it, and returns a token of 7 numbers
--   refund(tokens, charged, is_turn, token...)
--   credit(cost)
--
-- A slot is a position in KEYS, which holds no key twice. A key's generation is a random
-- number, drawn whenever it starts afresh. A token from another generation refunds nothing.

local call, pack, unpack_from = redis.call, struct.pack, struct.unpack
local floor, min, max, format = math.floor, math.min, math.max, string.format

local VERSION = 1
local BUCKET, PACED, WINDOW, FROM_FIRST, COUNTER, LOG, CALENDAR = 1, 2, 3, 4, 5, 6, 7
local TAKE, PEEK, CHARGE, RESERVE, WAIT = 1, 2, 3, 4, 5
local REFUND, CANCEL, CREDIT, SETTLE, MOVE = 6, 7, 8, 9, 10
local BLOCK, DELETE, READ_SHAPES, LIST_BLOCK, READ_BLOCKS, COUNT_INSTANCES = 11, 12, 13, 14, 15, 16
local ALLOWED, LIMITED, IMPOSSIBLE, UNREADABLE, FLAGGED, WRONG_DATE, DATA = 0, 1, 2, 3, 6, 7, 8
local EXACT = 2 ^ 53
-- Twice the largest capacity. It stands for a debt too large to count, which no refund lowers.
local FULL = 2e15
-- 126 years: the longest wait, and the longest that a key is kept.
local HORIZON = 4e15

-- Every run makes its functions anew, at a cost, so the caller says which of them its batch needs.
local supplied_time, deadline, random, client_time, has_buckets, has_windows, has_counters,
  has_logs, has_turns, has_shapes, has_sources, has_blocks, has_refunds, has_heartbeats, offset =
  unpack_from('<ddddBBBBBBBBBB', ARGV[1])
local only_charges = has_refunds + has_turns == 0
local time = call('TIME')
local server_time = time[1] * 1e6 + time[2]
-- Its callers have given up, so it must charge nothing.
if server_time > deadline then
  return pack('<d', server_time)
end
local now = supplied_time >= 0 and supplied_time or server_time

-- The quotient and remainder of (x * y + extra) / by, however large the product. A quotient past
-- 2^53 is approximate, and callers only compare such a one with their bounds.
local function divide(x, y, extra, by)
  local total = x * y + extra
  if total < EXACT then
    local rest = total % by
    return (total - rest) / by, rest
  end
  local quotient, y_quotient = floor(extra / by), floor(y / by)
  local rest, y_rest = extra - quotient * by, y - y_quotient * by
  while x > 0 do
    local bit = x % 2
    if bit == 1 then
      quotient, rest = quotient + y_quotient, rest + y_rest
      if rest >= by then quotient, rest = quotient + 1, rest - by end
    end
    x, y_quotient, y_rest = (x - bit) / 2, y_quotient * 2, y_rest * 2
    if y_rest >= by then y_quotient, y_rest = y_quotient + 1, y_rest - by end
  end
  return quotient, rest
end

-- Rounded up, plus a millisecond, since the server may count it from just before `TIME`. A
-- supplied time can stand still, so its keys get an hour more.
local spare_millis = supplied_time >= 0 and 3600002 or 2
local function millis_to_keep(recovery)
  return format('%d', (recovery - recovery % 1000) / 1000 + spare_millis)
end

-- String values are read in one command, and written when the batch ends if they have a recovery.
-- `unpack` fails near 8,000 values, so the largest batches take more than one.
local key_count, AT_ONCE = #KEYS, 4096
local values, recoveries =
  call('MGET', unpack(KEYS, 1, key_count < AT_ONCE and key_count or AT_ONCE)), {}
for first = AT_ONCE + 1, key_count, AT_ONCE do
  local more = call('MGET', unpack(KEYS, first, min(first + AT_ONCE - 1, key_count)))
  for index = 1, #more do values[first + index - 1] = more[index] end
end

-- Whether a key that `MGET` did not find holds another type. One command nearly always clears them
-- all; it may be refused, since release 0.1's ACL lacks it.
local are_all_absent
local function holds_another_type(slot)
  if are_all_absent == nil and key_count > 3 and key_count <= AT_ONCE then
    local absent, count = {}, 0
    for index = 1, key_count do
      if not values[index] then absent[count + 1], count = KEYS[index], count + 1 end
    end
    are_all_absent = redis.pcall('EXISTS', unpack(absent)) == 0
  end
  if are_all_absent then return false end
  local found = redis.pcall('LINDEX', KEYS[slot], '0')
  return found and (type(found) == 'string' or found.err:find('WRONGTYPE', 1, true))
end

-- A reply without figures.
local function bare(outcome, span)
  return pack('<BBddddd', outcome, 0, 0, 0, span or 0, 0, 0)
end

-- A reply that is followed by `bytes`.
local function data(bytes)
  return bare(DATA, #bytes) .. bytes
end

local function delete(slot)
  values[slot], recoveries[slot] = false, 0
end

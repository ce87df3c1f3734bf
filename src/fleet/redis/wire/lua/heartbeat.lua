-- What instances tell each other, so that each can decide alone while the server is away: how many
-- they are, and which keys are blocked.

local make_heartbeat = has_heartbeats == 1 and function()
  local ROUND, PAGE, MOST_PRUNED = 3e6, '500', '16'

  -- Each instance adds itself once in each round. `least` is the last round that it did so in.
  local function count_instances(slot)
    local round, previous, current = floor(server_time / ROUND), 0, 0
    if values[slot] and #values[slot] == 25 then
      local _, stored, earlier, later = unpack_from('<Bddd', values[slot])
      if stored >= round then
        round, previous, current = stored, earlier, later
      elseif stored + 1 == round then
        previous = later
      end
    end
    if least ~= round then
      -- A new instance joins the last round too, since the others may not be in this one yet.
      previous, current = previous + (least == 0 and 1 or 0), current + 1
      values[slot], recoveries[slot] = pack('<Bddd', VERSION, round, previous, current), 2 * ROUND
    end
    return data(pack('<dd', round, max(previous, current)))
  end

  local function entry(tag, position, its_end)
    return tag .. pack('<ddB', position, max(its_end - now, 0), its_end < 0 and 1 or 0)
  end

  -- The list of blocks is two sorted sets of tags. `changes` has them in the order of their latest
  -- change. `ends` has each block's end, negated once the block is lifted. An ACL that was written
  -- for release 0.2 refuses sorted sets, and the block itself must still hold.
  local function list_block(changes, ends, flag_lasts)
    local tag = records:sub(payload_offset, payload_offset + 31)
    local known = redis.pcall('ZSCORE', ends, tag)
    if type(known) == 'table' or flag_lasts == 0 or not known and block_span == 0 then return end
    known = tonumber(known) or 0
    local newest = tonumber(call('ZRANGE', changes, '-1', '-1', 'WITHSCORES')[2]) or 0
    local its_end = block_span > 0 and max(known, now + block_span) or -math.abs(known)
    call('ZADD', ends, format('%d', its_end), tag)
    call('PEXPIRE', ends, millis_to_keep(flag_lasts))
    local position = max(newest + 1, server_time)
    call('ZADD', changes, format('%d', position), tag)
    call('PEXPIRE', changes, millis_to_keep(flag_lasts))
    -- The server may be gone before the others next read the list.
    redis.pcall('PUBLISH', ARGV[2], entry(tag, position, its_end) .. changes)
    local over =
      call('ZRANGEBYSCORE', ends, format('%d', -now), format('%d', now), 'LIMIT', '0', MOST_PRUNED)
    if #over > 0 then
      call('ZREM', changes, unpack(over))
      call('ZREM', ends, unpack(over))
    end
  end

  -- One page of the changes after the position `least`.
  local function read_blocks(changes, ends)
    local entries = {}
    local page = redis.pcall('ZRANGEBYSCORE', changes, format('(%d', least), '+inf', 'WITHSCORES',
      'LIMIT', '0', PAGE)
    for index = 1, #page, 2 do
      local its_end = tonumber(call('ZSCORE', ends, page[index])) or 0
      entries[#entries + 1] = entry(page[index], tonumber(page[index + 1]), its_end)
    end
    return data(table.concat(entries))
  end

  return function(slot)
    if action == COUNT_INSTANCES then return count_instances(slot) end
    if action == READ_BLOCKS then return read_blocks(KEYS[slot], KEYS[slot + block_offset]) end
    -- `LIST_BLOCK` is on the flag, which lasts as long as the latest block.
    extend_block(slot, block_span)
    local lasts = block_left(slot) or 0
    list_block(KEYS[slot + source_offset], KEYS[slot + block_offset], lasts)
    return noticed(HOLDS, lasts, bare(ALLOWED))
  end
end

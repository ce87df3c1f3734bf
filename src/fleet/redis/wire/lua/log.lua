-- The sliding log: a list of entries, oldest first, one for each microsecond that had a charge.
--
-- An entry holds the running total before and after it, so that every question is a search. A
-- refund near the end rewrites the totals behind it. Any other goes in a Fenwick tree, whose nodes
-- follow the entries: the one at `place` sums the refunds of the `lowest_bit(place)` entries from
-- there on. The oldest entry has a node if any counts, and the newest never has one.
--
-- A failed script is not rolled back, so writes come in an order that can only count too much.

local log_gauge = has_logs == 1 and function()
  local LAYOUT, SIZE, NODE = '<Bdddd', 33, '<dd'
  -- Totals wrap here, above all that a log counts: under `FULL`, and then one entry.
  local WRAP = 2 ^ 52
  local MOST_REWRITTEN = 32
  local slot, key, capacity, period, exists
  -- Of the newest entry.
  local generation, latest, before_latest, total
  -- The index of the first entry that counts, and the cost from there on.
  local first, used
  -- The entries read so far, and the oldest one's place if there is a tree.
  local entries, origin

  local function entry(index)
    if entries[index] == nil then entries[index] = call('LINDEX', key, format('%d', index)) end
    return entries[index]
  end

  local function fields(value)
    local _, _, at, before, after = unpack_from(LAYOUT, value)
    return at, before, after
  end

  local function write(index, at, before, after)
    call('LSET', key, format('%d', index),
      pack(LAYOUT, VERSION, generation, at, before % WRAP, after % WRAP))
  end

  local function lowest_bit(place)
    local bit = 1
    while place % (2 * bit) == 0 do bit = 2 * bit end
    return bit
  end

  local function node(index)
    if #entry(index) == SIZE then return 0 end
    local place, sum = unpack_from(NODE, entry(index), SIZE + 1)
    -- Release 0.1 trims a list without handing the origin on, which orphans its nodes.
    return place == origin + index and sum or 0
  end

  local function write_node(index, sum)
    entries[index] = entry(index):sub(1, SIZE) .. pack(NODE, origin + index, sum % WRAP)
    call('LSET', key, format('%d', index), entries[index])
  end

  local function refunded_from(index)
    local sum = 0
    while origin and entry(index) do
      sum, index = (sum + node(index)) % WRAP, index + lowest_bit(origin + index)
    end
    return sum
  end

  local function cost_from(index)
    local _, before = fields(entry(index))
    return (total - before - refunded_from(index)) % WRAP
  end

  local function cost_after(index)
    local _, _, after = fields(entry(index))
    return (total - after - refunded_from(index + 1)) % WRAP
  end

  local function is_before(index, time) return fields(entry(index)) < time end
  local function has_more_after(index, level) return cost_after(index) > level end

  -- The first entry from `index` on that has not `passed`, by doubling steps and then halving.
  -- Each step ends where a node does, so that all of them share their sums.
  local function search(index, passed, bound)
    local step, grows = 1, true
    while step >= 1 do
      local probe = index + step - 1 - ((origin or 0) + index) % step
      if entry(probe) and passed(probe, bound) then index = probe + 1 else grows = false end
      step = grows and step * 2 or step / 2
    end
    return index
  end

  local function load(index, _, most, length)
    slot, key, capacity, period = index, KEYS[index], most, length
    used, total, origin, exists = 0, 0, nil, false
    local newest, is_emptied = redis.pcall('LINDEX', key, '-1'), recoveries[slot] == 0
    if not newest then return true end
    if type(newest) ~= 'string' or #newest ~= SIZE or newest:byte() ~= VERSION then
      return is_emptied and call('DEL', key)
    end
    exists, generation, latest, before_latest, total = true, select(2, unpack_from(LAYOUT, newest))
    if latest + period > now and not is_emptied then
      local oldest, counts_from = call('LINDEX', key, '0'), max(now, latest) - period + 1
      local at, before = fields(oldest)
      entries, first, used = { [0] = oldest }, 0, (total - before) % WRAP
      if #oldest > SIZE then origin = unpack_from(NODE, oldest, SIZE + 1) end
      if at < counts_from then first = search(1, is_before, counts_from) end
      if origin or first > 0 then used = cost_from(first) end
    end
    return true
  end

  local function spent()
    return used
  end

  local function wait(cost)
    if used + cost <= capacity then return 0 end
    return fields(entry(search(first, has_more_after, capacity - cost))) + period - now
  end

  local function recovery()
    return used > 0 and latest + period - now or 0
  end

  local function expire()
    local answer = redis.pcall('PEXPIRE', key, millis_to_keep(recovery()))
    if type(answer) == 'table' then
      -- A new list would stay for ever.
      if not exists then call('DEL', key) end
      error(answer)
    end
  end

  local function drop_expired()
    if origin and refunded_from(first) > 0 then write_node(first, node(first)) end
    call('LTRIM', key, format('%d', first), '-1')
    entries, origin, first = { [0] = entries[first] }, origin and origin + first, 0
  end

  local function add(cost, fresh)
    local is_new = used == 0
    if not is_new and latest >= now then
      cost = min(cost, FULL - (total - before_latest) % WRAP)
      total, entries = (total + cost) % WRAP, {}
      write(-1, latest, before_latest, total)
    else
      if is_new then generation = fresh end
      latest, before_latest, total = now, total, (total + cost) % WRAP
      local newest = pack(LAYOUT, VERSION, generation, latest, before_latest, total)
      local length = call('RPUSH', key, newest)
      if is_new then entries, origin, first, recoveries[slot] = {}, nil, length - 1, nil end
      entries[length - 1] = newest
    end
    used = used + cost
    expire()
    -- Entries with a full debt behind them change no decision.
    if used > FULL then
      first = search(first, has_more_after, FULL / 2)
      used = cost_from(first)
    end
    if first > 0 then drop_expired() end
    return generation, latest, 0, 0, 0, 0, 0
  end

  -- Replaces the entries, of which none counts, with those of the log in `source`.
  local function copy(source)
    local all, existed = call('LRANGE', KEYS[source], '0', '-1'), exists
    for from = 1, #all, AT_ONCE do
      call('RPUSH', key, unpack(all, from, min(from + AT_ONCE - 1, #all)))
    end
    if existed then call('LTRIM', key, format('%d', -#all), '-1') end
    recoveries[slot] = nil
    load(slot, LOG, capacity, period)
    exists = existed
    expire()
  end

  if only_charges then return { load, spent, wait, recovery, add, copy = copy } end

  -- Takes `cost` out of the latest entries.
  local function credit(cost)
    if cost >= used then
      -- Deleted when the batch ends: while a slot moves, a deleted key cannot be written again.
      used, recoveries[slot] = 0, 0
      return
    end
    local last = search(first, has_more_after, cost)
    local at, before = fields(entry(last))
    local kept, gone, index = cost_from(last) - cost, refunded_from(last), last
    while origin do
      index = index - lowest_bit(origin + index)
      if index < 0 then break end
      if node(index) > 0 then write_node(index, refunded_from(index) - gone) end
    end
    write(last, at, before, before + kept)
    call('LTRIM', key, '0', format('%d', last))
    load(slot, LOG, capacity, period)
    expire()
  end

  -- Lowers the first of `tail`, which runs from `index` to the end, and removes it if it is empty.
  local function rewrite(index, tail, back)
    local at, before, after = fields(tail[1])
    local empties = (after - before) % WRAP == back
    if empties then index = index - 1 else write(index, at, before, after - back) end
    for number = 2, #tail do
      at, before, after = fields(tail[number])
      write(index + number - 1, at, before - back, after - back)
    end
    if empties then call('LTRIM', key, '0', '-2') end
  end

  local function note_in_tree(index, back)
    if not origin then
      origin = random % 2 ^ 40 + 1
      write_node(0, 0)
    end
    while index >= 0 do
      write_node(index, node(index) + back)
      index = index - lowest_bit(origin + index)
    end
  end

  local function refund(tokens, _, _, its_generation, its_time)
    if used == 0 or generation ~= its_generation then return end
    local index = search(first, is_before, its_time)
    if not entry(index) or fields(entry(index)) ~= its_time then return end
    local held = cost_from(index) - cost_after(index)
    if held <= 0 or held == FULL then return end
    local back = min(tokens, held)
    local tail = call('LRANGE', key, format('%d', index), format('%d', index + MOST_REWRITTEN))
    if #tail == 1 then return credit(back) end
    local is_near = #tail <= MOST_REWRITTEN and #table.concat(tail) == #tail * SIZE
    if is_near then rewrite(index, tail, back) else note_in_tree(index, back) end
    load(slot, LOG, capacity, period)
  end

  return { load, spent, wait, recovery, add, refund, credit, copy = copy }
end

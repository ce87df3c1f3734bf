-- A key's list of the shapes that its limiter's settings do not name, so that `reset` finds them.

local make_shape_list = has_shapes == 1 and function()
  local ENTRY = '<ds'

  -- Calls `visit` with the end and the name of each shape that may still have a count.
  local function each(slot, visit)
    local value, position = values[slot] or '', 2
    while value:byte() == VERSION and position + 8 < #value and value:byte(-1) == 0 do
      local ends, shape
      ends, shape, position = unpack_from(ENTRY, value, position)
      if ends > now then visit(ends, shape) end
    end
  end

  local function read(slot)
    local shapes = {}
    each(slot, function(_, shape) shapes[#shapes + 1] = shape end)
    return data(table.concat(shapes, ' '))
  end

  -- Lists the shape of the count in `slot`, which lasts for `span`.
  local function note(slot, span)
    local list, own = slot + shapes_offset, KEYS[slot]:match('.*:(.*)')
    -- For twice as long, so that few calls write the list.
    local last = now + min(2 * span, HORIZON)
    local entries, is_listed = { pack('<B', VERSION), pack(ENTRY, last, own) }, false
    each(list, function(ends, shape)
      if shape == own then
        is_listed = ends >= now + span
      else
        entries[#entries + 1], last = pack(ENTRY, ends, shape), max(last, ends)
      end
    end)
    if not is_listed then values[list], recoveries[list] = table.concat(entries), last - now end
  end

  return { read = read, note = note }
end
shape_list = make_shape_list and make_shape_list()
